"""Write faq.csv: the questions that a made-up bicycle hire gets, in many wordings."""

import csv
import random
from itertools import product
from pathlib import Path

# The price for a day, and where it is kept.
BICYCLES = {
    "city bike": (9, "at the station"),
    "tandem": (25, "in the old barn"),
    "cargo bike": (18, "behind the market"),
    "racing bike": (32, "by the lake"),
}
QUESTIONS = {
    "A {bicycle} costs {price} euros a day.": [
        "How much is a {bicycle}?",
        "What does a {bicycle} cost?",
        "What is the price of a {bicycle}?",
        "What would I pay for a {bicycle}?",
        "Is the {bicycle} expensive?",
        "What do you charge for the {bicycle}?",
    ],
    "The {bicycle} is {place}.": [
        "Where is the {bicycle}?",
        "Where do I pick up a {bicycle}?",
        "Where can I find the {bicycle}?",
        "Where do you keep the {bicycle}?",
        "Which place has a {bicycle}?",
        "Where do I go for a {bicycle}?",
    ],
    "Call us on channel 16, and we will mend it.": [
        "My {bicycle} has a flat tyre.",
        "The {bicycle} is broken.",
        "What if the {bicycle} breaks down?",
    ],
}
OPENINGS = ["", "Hello! ", "Hi. ", "Quick question. "]

rows = []
for answer, wordings in QUESTIONS.items():
    for (bicycle, (price, place)), wording, opening in product(
        BICYCLES.items(), wordings, OPENINGS
    ):
        facts = {"bicycle": bicycle, "price": price, "place": place}
        rows.append([opening + wording.format(**facts), answer.format(**facts)])
random.Random(0).shuffle(rows)

path = Path(__file__).with_name("faq.csv")
with path.open("w", encoding="utf-8", newline="") as file:
    csv.writer(file, lineterminator="\n").writerows([["question", "answer"], *rows])
