"""The one runner. `sweep`, `study` and `genbound run` each make a `Plan`, and it is carried out here."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

from genbound_jax import devices
from genbound_jax.runs.record import Kind
from genbound_jax.storage.files import Arrays
from genbound_jax.storage.folders import FolderKind, claim, part_name
from genbound_jax.storage.store import MemoryStore, Store
from genbound_jax.studies import reuse
from genbound_jax.studies.cells import Cell
from genbound_jax.training.progress import Forecast, Workload, progress_bar
from genbound_jax.training.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class Plan:
    """Some cells, and the folders that keep them.

    Attributes:
        cells: those of each learner come with the smallest n first.
        folders: those to hold, the outermost first. There are none if the runs stay in memory.
        kind: of those folders.
        neighbours: stored cells that must pass the same checks, but are not written to.
        trust_runs: keep the stored runs whatever has changed, and train none of them again.
        on_acceptance: writes whatever the folders keep beside their cells.
        progress: whether to show a bar.
        announce: is told the workload before anything trains. It may return what tells the time left.
        check_first_run: refuses the arrays of a cell's first run if they show that measuring would fail.
    """

    cells: Sequence[Cell]
    folders: Sequence[Path]
    kind: FolderKind
    neighbours: Sequence[Cell] = ()
    trust_runs: bool = False
    on_acceptance: Callable[[], object] = lambda: None
    progress: bool | None = None
    announce: Callable[[Workload], Forecast | None] = lambda workload: None
    check_first_run: Callable[[Cell, Arrays], None] = lambda cell, arrays: None


def _title(cell: Cell) -> str:
    if cell.folder:
        return cell.folder.name
    return part_name(cell.record.name, {**cell.record.params, "n": cell.design.n})


def _fill(plan: Plan, cell: Cell, trainer: Trainer, store: Store) -> Generator[int, None, None]:
    """Trains what a store lacks, and yields how many runs have finished since it last did."""
    yield 0
    try:
        with contextlib.closing(trainer.fill(store)) as chunks:
            for added in chunks:
                store.keep_files(trainer.files_read())
                if first_run := trainer.first_run:
                    trainer.first_run = None
                    plan.check_first_run(cell, first_run)
                yield added
    except (RuntimeError, ValueError) as error:
        if cell.record.kind is not Kind.SWEEP:
            error.add_note(f"This was while training {_title(cell)}.")
        raise
    finally:
        store.keep_files(trainer.files_read())


def _train(
    plan: Plan, stores: dict[int, Store], workload: Workload, forecast: Forecast | None
) -> Generator[tuple[int, Store], None, None]:
    """Yields the number and the store of each cell once it may be measured, and then lets go of it.

    Measuring starts JAX, which takes most of a GPU's memory. So it waits for the end of all training, unless
    a learner has started JAX anyway.
    """
    # Hosts must agree on what is missing, so they all look before any of them writes.
    unfinished = {number for number, store in stores.items() if not store.finished().all()}
    full: list[int] = []
    with contextlib.ExitStack() as shown:
        bar = progress_bar(plan.progress, workload.stored, workload.stored + workload.new)
        start_bar = functools.cache(lambda: shown.enter_context(bar))  # A task's features come first.
        # The largest m takes longest to measure, so it goes first, while there is still training to do.
        for number, cell in sorted(enumerate(plan.cells), key=lambda item: -item[1].record.largest_m):
            full.append(number)
            if number not in unfinished:
                continue
            trainer = cell.trainer()
            with contextlib.closing(_fill(plan, cell, trainer, stores[number])) as chunks:
                for added in chunks:
                    start_bar()(added)
                    if forecast:
                        forecast.note(added, trainer.seconds_per_run)
            while full and cell.is_traced:
                yield full[0], stores.pop(full.pop(0))
    yield from ((number, stores.pop(number)) for number in full)


@contextlib.contextmanager
def trained(plan: Plan) -> Iterator[Iterator[tuple[int, Store]]]:
    """Holds a plan's folders, and gives each cell's number with its full store as training goes on.

    If any folder is refused, none is touched.
    """
    with contextlib.ExitStack() as held:
        opened, neighbours = [], []
        stores: dict[int, Store]
        if plan.folders:
            devices.on_first_host(lambda: held.enter_context(claim(plan.folders, plan.kind)))
            opened = [reuse.open_cell(cell, trust_runs=plan.trust_runs) for cell in plan.cells]
            neighbours = [reuse.open_cell(cell, trust_runs=plan.trust_runs) for cell in plan.neighbours]
            stores = dict(enumerate(each.store for each in opened))
        else:
            in_memory = (MemoryStore(cell.design, cell.record.method, len(plan.cells)) for cell in plan.cells)
            stores = dict(enumerate(in_memory))

        repeats = reuse.repeats([*opened, *neighbours])
        new = sum(len(store.missing()) for store in stores.values())
        total = sum(cell.design.masks[..., 0].size for cell in plan.cells)
        workload = Workload(new, total - new, sum(len(repeat.runs) for repeat in repeats))
        forecast = plan.announce(workload)
        for repeat in repeats:
            reuse.confirm(repeat, opened)

        def write() -> None:
            plan.on_acceptance()
            for each in opened:
                each.store.write_record()

        if plan.folders:
            devices.on_first_host(lambda: None)  # No host writes until all have looked.
            devices.on_first_host(write)
        for each in opened:
            each.store.damaged.clear()  # They were set aside, and new chunks will take their names.
        yield held.enter_context(contextlib.closing(_train(plan, stores, workload, forecast)))
