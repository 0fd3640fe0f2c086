"""Write dates.csv: random dates in five spellings, each with its ISO form."""

import csv
import random
from datetime import date
from pathlib import Path

SPELLINGS = (
    "{d.day} {d:%B} {d.year}",
    "{d:%B} {d.day}, {d.year}",
    "{d:%b} {d.day} {d.year}",
    "{d:%a}, {d.day} {d:%b} {d.year}",
    "{d.day}.{d.month}.{d.year}",
)

generator = random.Random(0)
days = generator.sample(range(date(1900, 1, 1).toordinal(), date(2100, 1, 1).toordinal()), 2000)
with Path(__file__).with_name("dates.csv").open("w", encoding="utf-8", newline="") as file:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["written", "iso"])
    for day in map(date.fromordinal, days):
        writer.writerow([generator.choice(SPELLINGS).format(d=day), day.isoformat()])
