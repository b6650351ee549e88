"""The runs of an estimate, from a design, its masks alone, or membership masks."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import numpy as np
from jaxtyping import PyTree, Shaped

from genbound_jax.design import Design, Provenance, check_tuples_fit, checked_design
from genbound_jax.design.swept import notes_of_sweep
from genbound_jax.losses.masked_runs import MaskedRuns, Memberships
from genbound_jax.reading.alignment import aligned_runs
from genbound_jax.report import Pairing
from genbound_jax.support.arrays import ArrayInput, as_numbers
from genbound_jax.uncertainty.intervals import Figure
from genbound_jax.uncertainty.runs import overlap
from genbound_jax.uncertainty.spread import RowTable, Sampling

# A stored table keeps this many digits of its largest entry.
_DIGITS = 5


def _digest(array: Shaped[np.ndarray, "..."]) -> str:
    return hashlib.sha256(str(array.shape).encode() + array.tobytes()).hexdigest()[:16]


def _rounded(table: RowTable) -> tuple[tuple[tuple[float, ...], ...], ...]:
    largest = float(abs(table).max()) or 1.0
    rounded = table.round(_DIGITS - int(np.ceil(np.log10(largest))))
    return tuple(tuple(map(tuple, by_group)) for by_group in rounded.tolist())


class _RunsOfDesign(MaskedRuns):
    """Runs that know which n would give them more rows."""

    design: Design

    def check_m(self, m: int) -> None:
        check_tuples_fit(self.design, m)


class GivenRuns:
    """What is known of the runs and of their samples.

    Attributes:
        masked: their masks.
        notes: what the sweep that gave the outputs found in its data, such as copies of samples.
        design: their design, if it was given.
        indices: the position in the data of each sample, if that is known.
        units: the same for what was drawn independently, which is the groups if there are any.
        per_group: how many samples each group gave, if there are any.
        provenance: what is known of the pool.
        n: the size of a training set. Without pairs, the number of samples.
        overlap: the share of their `units` that two supersamples have in common, if that is known.
    """

    def __init__(
        self, masks: Design | ArrayInput | None, members: ArrayInput | None, outputs: PyTree
    ) -> None:
        if (masks is None) == (members is None):
            raise ValueError(
                "Give a design or its masks, or else runs without pairs as estimate(members=..., losses=...)."
            )
        given_masks = masks.masks if isinstance(masks, Design) else masks
        self.notes = () if given_masks is None else notes_of_sweep(given_masks, outputs)
        masks, members = aligned_runs(masks, outputs), aligned_runs(members, outputs)
        self.masked: MaskedRuns
        self.design = self.indices = self.units = self.per_group = self.overlap = None
        self.provenance = Provenance()
        if members is not None:
            members = as_numbers(members, "members")
            self.masked = Memberships(members)
            self.provenance = Provenance(pool_size=members.shape[1])
        elif isinstance(masks, Design):
            self.masked = _RunsOfDesign(masks.masks, traced=False)
            indices = as_numbers(masks.indices, "indices")
            by_supersample = indices[None] if indices.ndim == 2 else indices
            design = checked_design(masks._replace(indices=by_supersample, masks=self.masked.masks))
            self.design = self.masked.design = design
            self.indices, self.units = design.indices, design.units
            self.per_group, self.provenance = design.per_group, design.provenance
            self.overlap = overlap(design.units)
        else:
            self.masked = MaskedRuns(masks, traced=False)
        self.n = self.masked.n if self.design is None else self.design.n

    @property
    def may_hide_overlap(self) -> bool:
        """Whether supersamples may share more than is known.

        A design that was rebuilt from its arrays may have lost its groups, and different samples of one group
        are not independent. Indices that take every position once cannot have stood for groups.
        """
        if self.masked.k1 == 1:
            return False
        if self.design is None:
            return True
        indices = self.design.indices
        is_drawn = self.provenance.pool_size is not None or self.per_group is not None
        return not is_drawn and not np.array_equal(np.sort(indices, None), np.arange(indices.size))

    @property
    def sampling(self) -> Sampling:
        """How the rows were drawn. Where that is in doubt, the supersamples are taken to share everything."""
        share = 1.0 if self.overlap is None or self.may_hide_overlap else self.overlap
        return Sampling(k1=self.masked.k1, rows=self.masked.n, n=self.n, overlap=share)

    def pairing(self, figures: Mapping[str, Figure], one_sample: float) -> Pairing | None:
        """What a comparison needs of these figures, if there are any."""
        if not figures:
            return None
        return Pairing(
            masks=_digest(np.packbits(self.masked.masks, axis=2)),
            indices=None if self.units is None else _digest(self.units.astype("<i8")),
            tables={name: _rounded(figure.table) for name, figure in figures.items()},
            errors={name: float(np.sqrt(figure.error.fit)) for name, figure in figures.items()},
            overlap=self.sampling.overlap,
            one_sample=one_sample,
        )
