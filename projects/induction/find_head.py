"""When did the induction head form, and does the model need it? Give a run, or take the newest."""

import math
import sys
from pathlib import Path

from induction import TEST_WORDS, induction_scores

import mingpt


def copying(lm: mingpt.LanguageModel) -> float:
    """The typical probability of the right letter, once a word has begun again."""
    prompts, rests = [w + w[0] for w in TEST_WORDS], [w[1:] for w in TEST_WORDS]
    return math.exp(sum(lm.logprob(prompts, rests)) / sum(map(len, rests)))


history = mingpt.history(sys.argv[1] if sys.argv[1:] else Path(__file__).parent)
lm = history[max(history)]
scores = induction_scores(lm)
head = max(scores, key=lambda name: scores[name])

print(f"step  score of {head}  copying")
for step, earlier in history.items():
    print(f"{step:4}  {induction_scores(earlier)[head]:12.2f}  {copying(earlier):7.2f}")

curve = [(line["step"], line.get("induction_score", 0)) for line in history.run.metrics()]
formed = next(step for step, score in curve if score >= scores[head] / 2)
print(f"\nHead {head} forms at step {formed}, where it reaches half of its final score.\n")

print("ablated  score  copying")
for name, score in scores.items():
    with lm.ablate(name):
        print(f"{name:7}  {score:5.2f}  {copying(lm):7.2f}")
