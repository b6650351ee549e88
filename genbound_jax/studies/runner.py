"""The one runner. `sweep`, `study` and `genbound run` each make a `Plan`, and it is carried out here."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from genbound_jax import devices
from genbound_jax.storage.folders import FolderKind, claim
from genbound_jax.storage.store import MemoryStore, Store
from genbound_jax.studies import reuse
from genbound_jax.studies.cells import Cell
from genbound_jax.training.progress import Advance


class Workload(NamedTuple):
    """How many runs are to train, how many are stored, and how many of those are trained again."""

    new: int
    stored: int
    repeated: int


# It is told the workload before anything trains, and gives the context in which runs are counted.
Watch = Callable[[Workload], contextlib.AbstractContextManager[Advance]]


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
    """

    cells: Sequence[Cell]
    folders: Sequence[Path]
    kind: FolderKind
    neighbours: Sequence[Cell] = ()
    trust_runs: bool = False
    on_acceptance: Callable[[], object] = lambda: None


def _fill(cell: Cell, store: Store, advance: Advance) -> None:
    trainer = cell.trainer()
    advance(0)
    with contextlib.closing(trainer.fill(store)) as chunks:
        for added in chunks:
            advance(added)


def _train(
    cells: Sequence[Cell], stores: dict[int, Store], order: Sequence[int], advance: Advance
) -> Iterator[tuple[int, Store]]:
    """Yields the number and the store of each cell once it may be measured, and then lets go of it.

    Measuring starts JAX, which takes most of a GPU's memory. So it waits for the end of all training, unless
    a learner has started JAX anyway.
    """
    # Hosts must agree on what is missing, so they all look before any of them writes.
    unfinished = {number for number, store in stores.items() if not store.finished().all()}
    full: list[int] = []
    for number in order:
        full.append(number)
        if number in unfinished:
            try:
                _fill(cells[number], stores[number], advance)
            except (RuntimeError, ValueError) as error:
                if len(cells) > 1:
                    error.add_note(f"This was while training {_title(cells[number])}.")
                raise
            while full and cells[number].is_traced:
                yield full[0], stores.pop(full.pop(0))
    yield from ((number, stores.pop(number)) for number in full)


def _title(cell: Cell) -> str:
    if cell.folder:
        return cell.folder.name
    values: Mapping[str, object] = {**cell.record.params, "n": cell.design.n}
    return ",".join([str(cell.record.name), *(f"{name}={value}" for name, value in values.items())])


@contextlib.contextmanager
def trained(
    plan: Plan, watch: Watch, order: Sequence[int] | None = None
) -> Iterator[Iterator[tuple[int, Store]]]:
    """Holds a plan's folders, and gives each cell's number with its full store as training goes on.

    If any folder is refused, none is touched.

    Args:
        order: the numbers of the cells in the order in which to train them.
    """
    with contextlib.ExitStack() as held:
        opened, neighbours = [], []
        stores: list[Store]
        if plan.folders:
            devices.on_first_host(lambda: held.enter_context(claim(plan.folders, plan.kind)))
            opened = [reuse.open_cell(cell, trust_runs=plan.trust_runs) for cell in plan.cells]
            neighbours = [reuse.open_cell(cell, trust_runs=plan.trust_runs) for cell in plan.neighbours]
            stores = [each.store for each in opened]
        else:
            stores = [MemoryStore(cell.design, cell.record.method, len(plan.cells)) for cell in plan.cells]

        repeats = reuse.repeats([*opened, *neighbours])
        new = sum(len(store.missing()) for store in stores)
        total = sum(cell.design.masks[..., 0].size for cell in plan.cells)
        counting = watch(Workload(new, total - new, sum(len(repeat.runs) for repeat in repeats)))
        for repeat in repeats:
            reuse.confirm(repeat, opened)
        if plan.folders:
            devices.on_first_host(plan.on_acceptance)
            reuse.accept(opened)

        advance = held.enter_context(counting)
        by_number = dict(enumerate(stores))
        del stores
        yield _train(plan.cells, by_number, order or range(len(by_number)), advance)
