"""A program for `first_study`. It needs nothing else of this folder, so it runs under any version."""

import json
import sys
import time
from collections.abc import Callable

from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import ShuffleSplit, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

DATA = load_breast_cancer(return_X_y=True)
MODEL = make_pipeline(StandardScaler(), LogisticRegression())


def _cross_validate() -> None:
    splits = ShuffleSplit(200, train_size=200, test_size=200, random_state=0)
    cross_validate(MODEL, *DATA, cv=splits, return_train_score=True)


def _study(key: int, loss: str) -> None:
    import genbound_jax as gb

    if loss == "cross_entropy":
        gb.study(key, MODEL, DATA, loss=loss, n=200, loss_range=(0, 4.6), clip=True)
    else:
        gb.study(key, MODEL, DATA, loss=loss, n=200)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


if __name__ == "__main__":
    figures = {
        "cross_validate": _seconds(_cross_validate),
        "jax": _seconds(lambda: __import__("jax")),
        "first": _seconds(lambda: _study(0, sys.argv[1])),
        "second": _seconds(lambda: _study(1, sys.argv[1])),
    }
    figures["first"] += figures["jax"]
    print(json.dumps(figures))
