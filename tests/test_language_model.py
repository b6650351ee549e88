"""The example that fine-tunes a language model, on a tiny one with random weights."""

import random
import runpy
import sys

import joblib
import pytest
from helpers import ROOT

import genbound_jax as gb

EXAMPLE = ROOT / "examples" / "language_model.py"
END = "<end>"


def save_tiny_model(folder):
    """One layer over single characters."""
    import tokenizers
    import torch
    import transformers

    vocabulary = {token: number for number, token in enumerate([END, *map(chr, range(32, 127))])}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=characters, bos_token=END, eos_token=END
    )
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(vocabulary), "n_positions": 64, "n_embd": 32, "n_layer": 1, "n_head": 2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)


@pytest.mark.slow
def test_the_example_trains_eight_times_and_its_page_shows_the_most_memorised_lines(
    tmp_path, monkeypatch, capsys
):
    pytest.importorskip("transformers")
    assert len(EXAMPLE.read_text().splitlines()) <= 60
    save_tiny_model(tmp_path / "tiny")
    draw = random.Random(0)
    (tmp_path / "lines.txt").write_text("\n".join(f"Line {draw.randbytes(4).hex()}" for _ in range(42)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "lines.txt", "study", "tiny"])
    with joblib.parallel_config(n_jobs=1):
        texts = runpy.run_path(str(EXAMPLE), run_name="__main__")["texts"]

    assert "will do 8 trainings" in capsys.readouterr().err
    (report,) = gb.load_reports("study")
    assert report.n == 24 and len(report.samples.index) == 48 and report.gap > 0
    top = report.samples.most_memorised(3).index
    assert all(texts[index] in (tmp_path / "study" / "report.html").read_text() for index in top)
