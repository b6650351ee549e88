"""A PyTorch triplet model. Each job could as well run on a machine of its own.

genbound design --out triplets --pool-size 1000 --n 40 --k1 2 --k2 10
python pytorch_triplet.py triplets
genbound estimate triplets --loss triplet --out triplets
genbound report triplets
"""

import sys

import torch

import genbound_jax as gb

torch.manual_seed(0)
labels = torch.randint(4, (1000,))
features = torch.eye(4, 10)[labels] + 0.4 * torch.randn(1000, 10)

for job in gb.load_jobs(sys.argv[1]):
    if job.done:
        continue
    torch.manual_seed(job.number)
    x, y = features[job.train_indices], labels[job.train_indices]
    same = (y[:, None] == y).float()
    model = torch.nn.Sequential(torch.nn.Linear(10, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        unit = torch.nn.functional.normalize(model(x))
        positives, negatives = same.multinomial(1)[:, 0], (1 - same).multinomial(1)[:, 0]
        optimizer.zero_grad()
        torch.nn.functional.triplet_margin_loss(unit, unit[positives], unit[negatives]).backward()
        optimizer.step()
    job.save(embeddings=model(features[job.indices]), labels=labels[job.indices])
