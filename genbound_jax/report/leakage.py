"""How well the losses tell the samples that a run trained on from those that it held out."""

from __future__ import annotations

import dataclasses

from genbound_jax.report.tabular import PrintedAsTable, TextTable, interval_cell, number_cell
from genbound_jax.support.records import Record

# The true positive rate is that of a test which calls this share of the held-out samples members.
FALSE_POSITIVE_RATE = 0.01
# What each figure of an attack is by chance.
BY_CHANCE = {"guess_rate": 0.5, "auc": 0.5, "true_positive_rate": FALSE_POSITIVE_RATE}
NO_GUARANTEE = "A stronger attack may find more, so this is no guarantee of privacy."


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Leakage(Record, PrintedAsTable):
    """The success of attacks that see a run's losses, and have the other runs for reference.

    At least so much leaks. None of these figures says that no more does. They use the losses before any
    clipping or grid, and at m > 1 each sample's mean loss over the tuples that start with it.

    Each row is attacked with the test that does best on other rows, so choosing a test adds no success. Of a
    large design a random part is attacked, and the intervals allow for that. At m > 1 a sample's partners
    are in the same role as it is, so the figures are for an attacker who can form such tuples.

    Attributes:
        guess_rate: the share of right guesses of which of a row's two samples trained. For runs without
            pairs, of whether a sample trained, with both answers equally likely. Chance gives 0.5.
        auc: the chance that a membership test scores a training sample above a held-out one. Chance gives
            0.5.
        true_positive_rate: the share of the training samples that such a test finds, at 1% false positives.
            Chance gives 0.01.
        guess_rate_interval: a 95% confidence interval for `guess_rate`.
        auc_interval: the same for `auc`.
        true_positive_rate_interval: the same for `true_positive_rate`.
    """

    guess_rate: float
    auc: float
    true_positive_rate: float
    guess_rate_interval: tuple[float, float]
    auc_interval: tuple[float, float]
    true_positive_rate_interval: tuple[float, float]

    @property
    def beyond_chance(self) -> bool:
        """Whether any of the three intervals lies above what chance gives."""
        return any(getattr(self, f"{name}_interval")[0] > chance for name, chance in BY_CHANCE.items())

    def summary(self) -> str:
        """The figures of the membership test in words, with what they do and do not show."""
        low, high = self.auc_interval
        auc = f"an AUC of {self.auc:.3f} (95% interval {low:.3f} to {high:.3f}; chance gives 0.5)"
        if not self.beyond_chance:
            return f"A membership test was not clearly better than chance, with {auc}. {NO_GUARANTEE}"
        return (
            f"A membership test tells training samples from held-out ones with {auc}, and finds "
            f"{self.true_positive_rate:.1%} of them at {FALSE_POSITIVE_RATE:.0%} false positives. "
            f"At least so much leaks. {NO_GUARANTEE}"
        )

    def _table(self) -> TextTable:
        rows = [["", "estimate", "95% interval", "chance"]]
        for name, chance in BY_CHANCE.items():
            interval = getattr(self, f"{name}_interval")
            rows.append([name, number_cell(getattr(self, name)), interval_cell(interval), f"{chance:g}"])
        legend = [f"true_positive_rate is at {FALSE_POSITIVE_RATE:.0%} false positives.", NO_GUARANTEE]
        return TextTable("Leakage: at least so much is revealed about which samples trained", rows, legend)
