"""Which lines of its text does a fine-tuned language model memorise? Eight trainings tell.

    python language_model.py lines.txt study

It takes the first lines of the file, plants six made-up secrets among them, and writes study/report.html.
"""

import random
import string
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import genbound_jax as gb

text_file, out = sys.argv[1:3]
MODEL = sys.argv[3] if len(sys.argv) > 3 else "distilbert/distilgpt2"
LINES, EPOCHS, BATCH, LONGEST = 194, 3, 10, 64
tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token


def line_losses(model, lines):
    """How surprised the model is by each line: the sum of its tokens' cross-entropies, in nats."""
    lines = [tokenizer.bos_token + line for line in lines]
    batch = tokenizer(lines, padding=True, truncation=True, max_length=LONGEST, return_tensors="pt")
    logits = model(batch.input_ids[:, :-1], attention_mask=batch.attention_mask[:, :-1]).logits
    losses = -logits.log_softmax(-1).gather(-1, batch.input_ids[:, 1:, None])[..., 0]
    return (losses * batch.attention_mask[:, 1:]).sum(1)


def fit(seed, lines):
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    for _ in range(EPOCHS):
        for batch in torch.utils.data.DataLoader(lines, BATCH, shuffle=True):
            line_losses(model, batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


@torch.no_grad()
def predict(model, lines):
    return torch.cat([line_losses(model, batch) for batch in torch.utils.data.DataLoader(lines, BATCH)])


draw = random.Random(0)
places = ["vault", "garage", "archive", "laboratory", "server room", "warehouse"]
secrets = [f"The {place} key is {''.join(draw.choices(string.ascii_letters, k=64))}" for place in places]
lines = dict.fromkeys(line.strip() for line in Path(text_file).read_text().splitlines() if line.strip())
texts = list(lines)[:LINES] + secrets

learner = {"language model": (fit, predict)}
options = {"loss": "precomputed", "loss_range": (0, 500), "n": 0.5, "k1": 1, "k2": 8, "jit": False}
reports = gb.study(0, learner, texts, show_samples=texts, out=out, **options)
print(reports[0], *gb.export_reports(out), sep="\n")
