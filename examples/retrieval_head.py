"""Recall at 5 of a head on frozen sentence embeddings: does one caption of a photo find another?

python retrieval_head.py captions.jsonl    # each line has "captions", a list of two or more
It needs PyTorch and transformers, for the embeddings alone.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from transformers import AutoModel, AutoTokenizer

import genbound_jax as gb

gb.use_all_cores()
photos = [json.loads(line)["captions"][:2] for line in Path(sys.argv[1]).read_bytes().splitlines()][:400]
name = "sentence-transformers/all-MiniLM-L6-v2"
tokens = AutoTokenizer.from_pretrained(name)(np.ravel(photos).tolist(), padding=True, return_tensors="pt")
states = AutoModel.from_pretrained(name).requires_grad_(False)(**tokens).last_hidden_state.numpy()
views = states.mean(1, where=tokens.attention_mask.bool().numpy()[..., None]).reshape(len(photos), 2, -1)
optimizer = optax.adam(0.003)


def predict(head, views):  # A correction of rank 16, which starts at zero.
    return views + views @ head[0] @ head[1]


def fit(key, train):
    def step(_, carry):
        head, state = carry
        gradient = jax.grad(lambda head: gb.objectives.info_nce(*predict(head, train).swapaxes(0, 1)))(head)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(head, updates), state

    head = 0.05 * jax.random.normal(key, (384, 16)), np.zeros((16, 384), np.float32)
    return jax.lax.fori_loop(0, 20, step, (head, optimizer.init(head)))[0]


design = gb.draw_design(0, pool_size=len(views), n=100, k1=3, k2=20)
outputs = gb.sweep(0, fit, predict, views, design)
print(report := gb.estimate(design, gb.tuple_losses("retrieval", outputs, k=5)))
print(f"Recall at 5 of 100: {1 - report.train_risk:.1%} trained on, {1 - report.test_risk:.1%} held out.")
for index in report.samples.most_memorised(3).index:
    print("Memorised:", *photos[index])
