import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

from genbound_jax.cli.main import main
from genbound_jax.uncertainty.assessment import Uncertainty

os.environ["MPLBACKEND"] = "agg"
jax.config.update("jax_num_cpu_devices", 2)
# Workers and commands share one GPU, and compare its results exactly or with a CPU's.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_deterministic_ops=true"
# Most of the tests' time is compiling, and the older code generator, while JAX has it, takes a quarter less.
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false " + os.environ["XLA_FLAGS"]
if jax.default_backend() != "cpu":
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    jax.config.update("jax_default_matmul_precision", "highest")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
collect_ignore = ["killed_sweep.py"]  # A script, which a test starts.


@pytest.fixture(scope="session", autouse=True)
def own_compilation_cache(tmp_path_factory):
    """All workers' commands share one cache that starts empty, and leave the user's alone."""
    own = tmp_path_factory.getbasetemp()
    os.environ["XDG_CACHE_HOME"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))


@pytest.fixture(scope="module")
def quick_compilation():
    """For programs so tiny that nearly all their time goes to the compiler."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def plug_in_only(monkeypatch):
    """Reports get no floors, limits or intervals, which take most of a small estimate."""
    monkeypatch.setattr("genbound_jax.estimation.estimate.assess", lambda *args, **kwargs: Uncertainty())


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("GENBOUND_TEST_DATA"):
        pytest.skip("GENBOUND_TEST_DATA is not set")
    return Path(os.environ["GENBOUND_TEST_DATA"])


@pytest.fixture
def genbound(capsys):
    """Runs the command in this process, checks its status, and returns what it printed."""

    def call(*arguments, status=0):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            ended = 0
        except SystemExit as stop:
            ended = stop.code
        printed = capsys.readouterr()
        assert ended == status, printed.err
        return printed

    return call
