"""`trace --text` frames its example as training does."""

import pytest
from conftest import write

import mingpt
from mingpt.inspection.trace import trace_step
from mingpt.model import IGNORED


@pytest.mark.parametrize(
    "keys", [["data.format=pairs", "data.template=Q{prompt}A"], ["data.format=chat"]]
)
def test_the_text_is_a_prompt_and_only_the_response_is_trained_on(keys):
    write("sums.csv", "q,a\n" + "".join(f"{n},{n + 1}\n" for n in range(20)))
    sizes = ["trainer.max_iters=2", "model.block_size=32"]
    lm = mingpt.load(mingpt.train("tiny.yaml", ["data.source=sums.csv", *sizes, *keys]))
    prompt = lm.prompt_ids("7")
    rows = {row.name: row for row in trace_step(lm, text="7", with_values=True).rows}
    inputs, targets = rows["x"].values, rows["y"].values
    assert inputs[: len(prompt)] == prompt[: len(inputs)]
    assert [target == IGNORED for target in targets] == [
        position < len(prompt) - 1 for position in range(len(targets))
    ]
