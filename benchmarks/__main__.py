"""Speed and memory on the CPU or GPU that JAX finds. Each case has a process, and a peak, of its own."""

from __future__ import annotations

import subprocess
import sys

import tyro

CASES = {
    "synthetic": "training",
    "mlp": "training",
    "cnn": "training",
    "own_models": "own_models",
    "other_convolutions": "own_models",
    "run_memory": "memory",
    "store": "sweeps",
    "looped": "sweeps",
    "overhead": "overhead",
    "overhead_in_workers": "overhead",
    "sgld": "tracking",
    "quadruples": "counting",
    "pairs": "counting",
    "cifar_pairs": "counting",
    "retrieval": "counting",
    "valid_triplets": "counting",
    "limit": "limit_cost",
    "lira": "audits",
    "membership": "membership",
    "groups": "groups",
    "steadiness": "steadiness",
    "certificate_coverage": "certificates",
    "certificate_pairs": "certificates",
    "scaling": "scaling",
    "tables": "reading",
    "agreement": "agreement",
}


def command(name: str) -> list[str]:
    """The process of one case."""
    case = f"from benchmarks.{CASES[name]} import {name}; {name}()"
    return [sys.executable, "-c", f"import genbound_jax as gb; gb.use_all_cores(); {case}"]


def main(cases: tyro.conf.Positional[tuple[str, ...]] = ()) -> None:
    """Runs the named cases, or all of them."""
    if unknown := set(cases) - set(CASES):
        sys.exit(f"Unknown cases {sorted(unknown)}. Choose from {', '.join(CASES)}.")
    for name in cases or CASES:
        print(f"{name}:", flush=True)
        subprocess.run(command(name), check=True)


if __name__ == "__main__":
    tyro.cli(main)
