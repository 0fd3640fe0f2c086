import pytest


def test_sweep_ranks_tokenizers_by_bits_per_byte(command):
    rows = command("sweep", "tiny.yaml", "data.tokenizer=char,bpe", "--json").json()
    assert rows[0]["best_val_loss"] > rows[1]["best_val_loss"]
    for row in rows:
        scored = command("eval", row["run"], "--json").json()
        assert row["bits_per_byte"] == pytest.approx(scored["bits_per_byte"])


def test_sweep_ranks_survives_divergence_and_skips_what_is_done(command):
    words = [
        "sweep",
        "tiny.yaml",
        "optimizer.learning_rate=1e20,1e-4,1e-2",
        "optimizer.betas=[0.9,0.9]",
    ]
    first = command(*words, "--json").json()
    assert [row["config"] for row in first] == [
        {"optimizer.learning_rate": r} for r in (1e-2, 1e-4, 1e20)
    ]
    assert [row["status"] for row in first] == ["finished", "finished", "diverged"]
    again = command(*words, "--json")
    assert again.json() == first and again.err.count("Already in") == 3
    assert command("runs", "--json").json() == first[::-1]
    assert command("runs").out.splitlines()[0].split()[-1] == "learning_rate"
    command("sweep", "tiny.yaml", "model.n_head=2,3").refused("n_head")
    many = ",".join(map(str, range(1, 41)))
    command("sweep", "tiny.yaml", f"seed={many}", f"model.n_layer={many}").refused("1,600 points")
    assert len(command("runs", "--json").json()) == 3
