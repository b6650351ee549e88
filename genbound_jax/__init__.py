"""Information-theoretic generalization bounds for losses over any number of samples.

The public names stand here. They load on first use, so that the command's help and training jobs in other
frameworks do not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from genbound_jax import bounds as bounds
    from genbound_jax import functional as functional
    from genbound_jax import objectives as objectives
    from genbound_jax import plots as plots
    from genbound_jax.data.tables import read_table as read_table
    from genbound_jax.design import Design as Design
    from genbound_jax.design import draw_design as draw_design
    from genbound_jax.design import sample_design as sample_design
    from genbound_jax.devices import use_all_cores as use_all_cores
    from genbound_jax.estimation.compare import compare as compare
    from genbound_jax.estimation.estimate import estimate as estimate
    from genbound_jax.exact.solver import solve_exact as solve_exact
    from genbound_jax.langevin.bounds import with_sgld_bounds as with_sgld_bounds
    from genbound_jax.langevin.gradient_samples import gradient_samples as gradient_samples
    from genbound_jax.langevin.information import sgld_information as sgld_information
    from genbound_jax.langevin.sgld import sgld as sgld
    from genbound_jax.losses.describe import mixture as mixture
    from genbound_jax.losses.describe import stored_losses as stored_losses
    from genbound_jax.losses.describe import tuple_losses as tuple_losses
    from genbound_jax.report import Report as Report
    from genbound_jax.reports.collection import Reports as Reports
    from genbound_jax.reports.exports import export_reports as export_reports
    from genbound_jax.reports.results import load_reports as load_reports
    from genbound_jax.reports.results import save_reports as save_reports
    from genbound_jax.storage.jobs import load_jobs as load_jobs
    from genbound_jax.studies.study import study as study
    from genbound_jax.training.sweep import sweep as sweep
    from genbound_jax.training.sweep import sweep_epochs as sweep_epochs

_MODULES = ("bounds", "functional", "objectives", "plots")
_HOMES = {
    "Design": "design",
    "Report": "report",
    "compare": "estimation.compare",
    "Reports": "reports.collection",
    "draw_design": "design",
    "estimate": "estimation.estimate",
    "export_reports": "reports.exports",
    "gradient_samples": "langevin.gradient_samples",
    "load_jobs": "storage.jobs",
    "load_reports": "reports.results",
    "mixture": "losses.describe",
    "read_table": "data.tables",
    "sample_design": "design",
    "save_reports": "reports.results",
    "sgld": "langevin.sgld",
    "sgld_information": "langevin.information",
    "solve_exact": "exact.solver",
    "stored_losses": "losses.describe",
    "study": "studies.study",
    "sweep": "training.sweep",
    "sweep_epochs": "training.sweep",
    "tuple_losses": "losses.describe",
    "use_all_cores": "devices",
    "with_sgld_bounds": "langevin.bounds",
}
__all__ = [*_MODULES, *_HOMES]


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
