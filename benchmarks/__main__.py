"""Speed and memory on the CPU or GPU that JAX finds. Each case has a process, and a peak, of its own."""

from __future__ import annotations

import importlib
import inspect
import json
import subprocess
import sys
from pathlib import Path

import tyro

import genbound_jax as gb

CASES = {
    "synthetic": "training",
    "mlp": "training",
    "cnn": "training",
    "own_models": "own_models",
    "other_convolutions": "own_models",
    "run_memory": "memory",
    "store": "sweeps",
    "looped": "sweeps",
    "first_study": "overhead",
    "overhead": "overhead",
    "overhead_in_workers": "overhead",
    "grid": "grids",
    "sgld": "tracking",
    "sgld_small": "tracking",
    "quadruples": "counting",
    "pairs": "counting",
    "cifar_pairs": "counting",
    "retrieval": "counting",
    "valid_triplets": "counting",
    "routes": "routes",
    "limit": "limit_cost",
    "lira": "audits",
    "membership": "membership",
    "leakage_intervals": "membership",
    "groups": "groups",
    "steadiness": "steadiness",
    "certificate_coverage": "certificates",
    "certificate_pairs": "certificates",
    "scaling": "scaling",
    "tables": "reading",
    "agreement": "agreement",
}


def command(name: str, earlier: Path | None = None, rounds: int | None = None) -> list[str]:
    """The process of one case."""
    options = json.dumps({"earlier": earlier and str(earlier.resolve()), "rounds": rounds})
    return [sys.executable, "-c", "from benchmarks.__main__ import run_case; run_case()", name, options]


def run_case() -> None:
    """Runs the case of a `command`, with those of the options that it takes."""
    name, options = sys.argv[1], json.loads(sys.argv[2])
    gb.use_all_cores()
    case = getattr(importlib.import_module(f"benchmarks.{CASES[name]}"), name)
    options["earlier"] = options["earlier"] and Path(options["earlier"])
    taken = inspect.signature(case).parameters
    case(**{option: value for option, value in options.items() if value and option in taken})


def main(
    cases: tyro.conf.Positional[tuple[str, ...]] = (), earlier: Path | None = None, rounds: int | None = None
) -> None:
    """Runs the named cases, or all of them.

    Args:
        cases: their names.
        earlier: the folder of an unpacked earlier version, which some cases run in turns with this one.
        rounds: how many turns those cases take.
    """
    if unknown := set(cases) - set(CASES):
        sys.exit(f"Unknown cases {sorted(unknown)}. Choose from {', '.join(CASES)}.")
    if earlier and not (earlier / "genbound_jax").is_dir():
        sys.exit(f"{earlier} holds no folder genbound_jax. Unpack an earlier version there.")
    for name in cases or CASES:
        print(f"{name}:", flush=True)
        subprocess.run(command(name, earlier, rounds), check=True)


if __name__ == "__main__":
    tyro.cli(main)
