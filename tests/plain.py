"""A slow second implementation that shares no code with the library: loops, dictionaries and SciPy."""

import itertools
import math
from collections import Counter

import numpy as np
from scipy.optimize import brentq, minimize_scalar


def information(xs, ys, weights=None):
    weights = [1.0] * len(xs) if weights is None else weights
    joint, left, right = Counter(), Counter(), Counter()
    for x, y, weight in zip(xs, ys, weights, strict=True):
        joint[x, y] += weight
        left[x] += weight
        right[y] += weight
    size = sum(weights)
    value = sum(c / size * math.log(c * size / (left[x] * right[y])) for (x, y), c in joint.items() if c > 0)
    return value if value > 1e-14 else 0.0


def fast_rate(risk, information):
    def bound(c):
        return (-math.log(2 - math.exp(c)) / c - 1) * risk + information / c

    if risk == 0 or information == 0:
        return information / math.log(2)
    # The best constant can lie within 1e-9 of log 2, so the search is over the logarithm of that distance.
    found = minimize_scalar(
        lambda t: bound(math.log(2) * (1 - math.exp(t))),
        bounds=(-34, -1e-9),
        method="bounded",
        options={"xatol": 1e-12},
    )
    return found.fun


def kl(p, q):
    return sum(a * math.log(a / b) for a, b in ((p, q), (1 - p, 1 - q)) if a > 0)


def binary_kl(risk, information):
    if risk == 1 or kl(risk, (risk + 1) / 2) <= information:
        return 1 - risk
    return (
        brentq(lambda gap: kl(risk, risk + gap / 2) - information, 0, 1 - risk, xtol=1e-14)
        if information
        else 0.0
    )


def tuple_loss(name, embeddings, labels, threshold):
    unit = embeddings / np.linalg.norm(embeddings, axis=-1, keepdims=True)
    y = list(labels)
    if name == "quadruplet":
        score, related = unit[0] @ unit[1] - unit[2] @ unit[3], y[0] == y[1] and len({y[0], y[2], y[3]}) == 3
    else:
        score, related = (
            unit[0] @ unit[1] - sum(unit[0] @ other for other in unit[2:]),
            y[0] == y[1] and y[0] not in y[2:],
        )
    return (score >= threshold) != related


def dense_losses(loss, masks, m):
    """`loss(i, j, rows, columns)` on every tuple of both halves, as two arrays (k1, k2) + (n,) * m."""
    k1, k2, n = masks.shape
    losses = np.zeros((2, k1, k2, *[n] * m))
    for role, i, j in np.ndindex(2, k1, k2):
        for rows in itertools.permutations(range(n), m):
            losses[(role, i, j, *rows)] = loss(i, j, list(rows), masks[i, j, list(rows)] ^ role)
    return losses


def report(masks, train, test, pool="none", tuples=None):
    """The core of a report, from dense 0/1 losses."""
    k1, k2, n = masks.shape
    tuples = tuples or list(itertools.permutations(range(n), train.ndim - 2))
    tables = {}
    for i, (place, rows) in itertools.product(range(k1), enumerate(tuples)):
        for j in range(k2):
            s, a, b = int(masks[i, j, rows[0]]), int(train[(i, j, *rows)]), int(test[(i, j, *rows)])
            key = {"none": (i, place), "supersamples": place, "all": 0}[pool]
            tables.setdefault(key, []).append((s, b, a) if s else (s, a, b))
    each = []
    for table in tables.values():
        s, minus, plus = zip(*table, strict=True)
        variables = ([b - a for _, a, b in table], list(zip(minus, plus, strict=True)), minus, plus)
        each.append([information(s, variable) for variable in variables])
    difference, pair, minus, plus = np.array(each).T
    index = (slice(None), slice(None), *np.array(tuples).T)
    risks, least = train[index].mean(-1), np.minimum(pair, minus + plus).mean()
    return {
        "train_risk": risks.mean(),
        "test_risk": test[index].mean(),
        "difference": difference.mean(),
        "pair": pair.mean(),
        "minus": minus.mean(),
        "plus": plus.mean(),
        "square_root": np.sqrt(2 * difference).mean(),
        "binary_kl": binary_kl(risks.mean(), pair.mean()),
        "fast_rate": fast_rate(risks.mean(), least),
        "variance": fast_rate((risks.mean() - 0.19 * (risks**2).mean()) / 0.81, least),
    }


def numbers(report):
    """The same numbers of one of the library's reports."""
    gaps = {name: bound.gap for name, bound in report.bounds.items()}
    return {"train_risk": report.train_risk, "test_risk": report.test_risk, **report.information, **gaps}


def valid_report(masks, losses, valid, pool="none"):
    """The same over valid tuples. `losses` and `valid` are each (train, test), as `dense_losses` gives."""
    n, m = masks.shape[2], valid.ndim - 3
    share = valid.sum() / (2 * masks[..., 0].size * math.perm(n, m))
    numbers = report(masks, *np.where(valid, losses, 0), pool)
    informations = ("difference", "pair", "minus", "plus")
    return {name: value if name in informations else value / share for name, value in numbers.items()}


def samples(design, train, test, valid=None):
    """By position in the data: the memorisation, information and runs of each sample, from 0/1 losses."""
    k1, k2, n = design.masks.shape
    valid = np.ones((2, *train.shape)) if valid is None else valid
    found = {}
    for i, row, column in np.ndindex(k1, n, 2):
        roles = design.masks[i, :, row] ^ column
        tuples = [rows for rows in itertools.permutations(range(n), train.ndim - 2) if rows[0] == row]
        counted = np.array([[valid[(roles[j], i, j, *rows)] for j in range(k2)] for rows in tuples])
        losses = counted * [[(train, test)[roles[j]][(i, j, *rows)] for j in range(k2)] for rows in tuples]
        if counted[:, roles == 0].any() and counted[:, roles == 1].any():
            trained, held_out = (losses[:, roles == r].sum() / counted[:, roles == r].sum() for r in (0, 1))
            leaked = np.mean([information(roles, each) for each in losses]) / counted.mean()
            found.setdefault(design.indices[i, row, column], []).append(
                (held_out - trained, leaked, counted.mean())
            )
    result = {}
    for index, places in sorted(found.items()):
        figures = np.array(places)
        result[index] = (*np.average(figures[:, :2], 0, figures[:, 2]), k2 * len(places))
    return result


def unpaired_report(members, losses):
    """The core of a report on membership masks, from 0/1 losses; and each sample's memorisation."""
    when_in, when_out, divergences = [], [], []
    for inside, loss in zip(members.T, losses.T, strict=True):
        when_in.append(loss[inside].mean())
        when_out.append(loss[~inside].mean())
        divergences.append(information(inside, loss, np.where(inside, 1 / inside.sum(), 1 / (~inside).sum())))
    risk, twice = np.mean(when_in), 2 * np.mean(divergences)
    run_risks = np.array(
        [loss[inside].sum() / max(inside.sum(), 1) for inside, loss in zip(members, losses, strict=True)]
    )
    numbers = {
        "train_risk": risk,
        "test_risk": np.mean(when_out),
        "minus": twice / 2,
        "pair": twice,
        "square_root": np.sqrt(2 * np.array(divergences)).mean(),
        "binary_kl": binary_kl(risk, twice),
        "fast_rate": fast_rate(risk, twice),
        "variance": fast_rate((risk - 0.19 * min((run_risks**2).mean(), risk)) / 0.81, twice),
    }
    return numbers, np.subtract(when_out, when_in)
