"""The commands that compute: starting JAX, showing progress, and printing results."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import platformdirs

from genbound_jax import devices
from genbound_jax.certificates.certify import certify
from genbound_jax.cli.guard import in_flags, say
from genbound_jax.exports import text
from genbound_jax.exports.results import Results, check_writable, versions, write_results
from genbound_jax.losses.outputs import OUTPUT_NAMES
from genbound_jax.losses.recipe import TupleLosses
from genbound_jax.report import Report
from genbound_jax.storage.files import Arrays, read_npz
from genbound_jax.studies.measures import Measure
from genbound_jax.studies.measuring_again import measure_path
from genbound_jax.studies.named_arrays import requested_losses
from genbound_jax.tasks.defaults import load_task
from genbound_jax.tasks.flags import Machine, RunFlags
from genbound_jax.tasks.planning import run_task
from genbound_jax.tasks.task import Task

_KEYS_OF_ONE_MODEL = (*OUTPUT_NAMES, "labels", "classes", "thresholds", "groups")


def _use_cache() -> None:
    """Keeps compiled programs where `JAX_COMPILATION_CACHE_DIR` says, even at a URL, or in our folder."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    chosen = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    with contextlib.suppress(OSError):  # A read-only home only costs time.
        place = chosen or platformdirs.user_cache_dir("genbound-jax", appauthor=False, ensure_exists=True)
        jax.config.update("jax_compilation_cache_dir", place)


def _own_gpus(machine: Machine) -> tuple[int, ...] | None:
    """A coordinator on loopback means one host, whose GPUs the processes take one each."""
    is_one_host = (machine.coordinator or "").startswith(("127.", "localhost:", "[::1]"))
    were_chosen = os.environ.keys() & {"CUDA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS"}
    if not machine.gpus and is_one_host and not were_chosen and machine.processes != 1:
        return (machine.process_id or 0,)
    return machine.gpus or None


def _join(machine: Machine) -> None:
    # JAX would hold SIGTERM back for a checkpoint. Every chunk is one already.
    jax.config.update("jax_enable_preemption_service", False)
    address, processes, number = machine.coordinator, machine.processes, machine.process_id
    initialize = functools.partial(jax.distributed.initialize, local_device_ids=_own_gpus(machine))
    remedy = "Give --coordinator HOST:PORT, --processes N and --process-id from 0 to N - 1 together."
    if (address, processes, number) == (None, None, None):
        try:
            initialize()
        except ValueError as error:
            raise ValueError(f"--distributed found no cluster. {remedy}") from error
    elif number not in range(processes or 0) or ":" not in (address or ""):
        raise ValueError(remedy)
    else:
        initialize(
            address,
            processes,
            number,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )


def start(machine: Machine) -> None:
    """Sets up JAX's devices, cache and hosts."""
    devices.use_all_cores()
    if machine.cache:
        _use_cache()
    else:
        jax.config.update("jax_enable_compilation_cache", False)
    if machine.distributed:
        _join(machine)
    elif machine.gpus or (machine.coordinator, machine.processes, machine.process_id) != (None, None, None):
        raise ValueError("--coordinator, --processes, --process-id and --gpus need --distributed.")
    if machine.cache and jax.__version_info__ < (0, 10, 2) and devices.on_cpu():
        # These releases log a false CPU mismatch for each cached program. Real failures still raise.
        jax.config.update("jax_logging_level", "CRITICAL")


def _is_one_stream() -> bool:
    """Whether standard output and standard error go to the same terminal or file."""
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except (OSError, ValueError):  # They are no files, as in a notebook.
        return False


def _say_notes(reports: Sequence[Report], *, printed: bool) -> None:
    """The tables that were `printed` have the serious notes, which nobody need read twice."""
    for note in text.summary_notes(reports, serious=not (printed and _is_one_stream())):
        say(f"Note: {note}")


def run(
    name: str, flags: RunFlags, load: Callable[[str, RunFlags], Task] = load_task
) -> tuple[Path, Results]:
    """`genbound run`. It returns the run folder and its results."""
    start(flags)
    with devices.first_host_first():
        task = load(name, flags)
    is_first = jax.process_index() == 0
    folder, results = run_task(task, say if is_first else lambda _: None)
    if is_first:
        text.print_summary(results.reports, sys.stdout)
        _say_notes(results.reports, printed=True)
        say(f"Wrote {folder / 'results.json'}. For a page and figures, run: genbound report {folder}")
    return folder, results


def estimate(
    path: Path, flags: Mapping[str, Any], machine: Machine, *, as_json: bool, out: Path | None
) -> None:
    """`genbound estimate`."""
    start(machine)
    if out:
        check_writable(out, config_keys=("path", "tuples", "estimator"))
    reports = measure_path(path, Measure.of_flags(flags), flags["k1"], flags["k2"])
    if jax.process_index() > 0:
        return
    results = Results(reports, {"path": str(path), **flags}, versions())
    if out:
        write_results(out, results)
    if as_json:
        print(json.dumps(reports[0].to_dict() if len(reports) == 1 else results.to_dict()))
    else:
        text.print_each(reports, sys.stdout)
    _say_notes(reports, printed=not as_json)


def _read_one_model(path: Path) -> Arrays:
    """An unknown key is refused, since groups under another name would void the certificate in silence."""
    arrays = read_npz(path)
    if arrays.keys() & {"masks", "members"}:
        raise ValueError(f"{path} holds many runs, not one model. Measure it with: genbound estimate {path}")
    if unknown := sorted(arrays.keys() - set(_KEYS_OF_ONE_MODEL)):
        raise ValueError(
            f"{path} has keys that a certificate cannot use: {', '.join(unknown)}. Remove them, or rename "
            f"them to one of {', '.join(_KEYS_OF_ONE_MODEL)}."
        )
    return arrays


def _losses_of_one_model(arrays: Arrays, measure: Measure, threshold: float | None) -> TupleLosses:
    """`threshold` serves a file that has none of its own."""
    with_threshold = arrays if threshold is None else {"thresholds": np.array(threshold)} | arrays
    losses = requested_losses(with_threshold, measure)
    if losses.thresholds and "thresholds" not in with_threshold:
        raise ValueError(
            f"The {losses.name} loss needs a threshold that was chosen on other samples. Give --threshold, "
            "or a --loss that has none, such as triplet_order."
        )
    if threshold is not None and not losses.thresholds:
        raise ValueError(f"The {losses.name} loss has no threshold. Leave --threshold out.")
    return losses


def certify_files(
    paths: list[Path], flags: object, *, threshold: float | None, confidence: float, as_json: bool
) -> None:
    """`genbound certify`: the certificate of one file, or of the first of two against the second."""
    files = list(map(_read_one_model, paths))
    if threshold is not None and all("thresholds" in arrays for arrays in files):
        raise ValueError(f"{paths[0]} has a threshold of its own. Leave --threshold out.")
    given_groups = [arrays["groups"] for arrays in files if "groups" in arrays]
    if len(given_groups) == 2 and not np.array_equal(given_groups[0], given_groups[1]):
        raise ValueError("The two files have different groups. Give both models the same samples.")
    groups = given_groups[0] if given_groups else None
    start(Machine())
    measure = Measure.of_flags(vars(flags))
    first, *others = (_losses_of_one_model(arrays, measure, threshold) for arrays in files)
    against = others[0] if others else None
    seed = measure.options["seed"]
    found = certify(first, against=against, confidence=confidence, groups=groups, seed=seed)
    print(json.dumps(dataclasses.asdict(found)) if as_json else in_flags(str(found)))
