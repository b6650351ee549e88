"""From information to a bound on the gap. Informations are in nats, and losses in [0, 1].

Every function is elementwise: its arguments are numbers or arrays of shapes that broadcast, and so is its
result. Gradients are the true ones, but finite at zero risk or information, where the slope can be infinite.
Theorem numbers are those of Dong et al., ICML 2024.

L_n is the training risk and L the test risk. A tuple has two losses, `minus` with column 0 of its first row
and `plus` with column 1. I_minus, I_plus, I_pair and I_difference are the mutual informations between that
row's mask bit and each loss, both, and their difference.
"""

from __future__ import annotations

import numpy as np

from genbound_jax.core.numerics import Values, kl, largest, phi, sqrt
from genbound_jax.support.arrays import namespace


def square_root(information: Values) -> Values:
    """sqrt(2 I). Its mean over tuples is Theorem 4.2 or 4.4 at I_difference, and 4.1 at all 2^m losses.

    Args:
        information: I, of one tuple.

    >>> float(square_root(0.02))
    0.2
    """
    return sqrt(2 * information)


def binary_kl(train_risk: Values, information: Values) -> Values:
    """Theorem 4.8: the largest L <= 1 with d(L_n || (L_n + L) / 2) <= I, less L_n.

    d(p || q) = p log(p / q) + (1 - p) log((1 - p) / (1 - q)) is the binary KL divergence.

    Args:
        train_risk: the mean training loss, L_n.
        information: I, the mean over tuples of I_pair.

    >>> round(float(binary_kl(0.1, 0.05)), 4)
    0.2402
    """
    return largest(lambda gap: kl(train_risk, train_risk + gap / 2), information, 1 - train_risk)


def fast_rate_slope(constant: Values) -> Values:
    """The least weight C1 of the training risk that Theorems 3.10 and 4.6 allow at C2 in (0, log 2)."""
    xp = namespace(constant)
    return -xp.log1p(-xp.expm1(constant)) / constant - 1


def fast_rate(train_risk: Values, information: Values, *, constant: Values | None = None) -> Values:
    """Theorem 4.6: the least c(C) L_n + J / C over C, with c(C) = -log(2 - e^C) / C - 1.

    That is the largest L with phi(L_n, L) <= J, less L_n, where phi(a, b) = a log(a / M) + b log(b / M) and
    M = (a + b) / 2. The result can pass 1 - L_n. At J = mean (I_minus + I_plus) it is Theorem 4.5.

    Args:
        train_risk: the mean training loss, L_n.
        information: J, the mean over tuples of min(I_pair, I_minus + I_plus).
        constant: C in (0, log 2). By default the best is taken.

    >>> round(float(fast_rate(0.0, 0.0693147)), 5)
    0.1
    """
    if constant is not None:
        return fast_rate_slope(constant) * train_risk + information / constant
    ceiling = fast_rate(train_risk, information, constant=0.3)
    return largest(lambda gap: phi(train_risk, train_risk + gap), information, ceiling)


def variance(
    train_risk: Values,
    mean_square_risk: Values,
    information: Values,
    *,
    gamma: float = 0.9,
    constant: Values | None = None,
) -> Values:
    """Theorem 4.7, for 0/1 losses: `fast_rate` with V / gamma^2 in place of L_n.

    V = L_n - (1 - gamma^2) x (mean square risk). Since V / gamma^2 >= L_n, it is never below `fast_rate`.

    Args:
        train_risk: the mean training loss, L_n.
        mean_square_risk: the mean over runs of the squared training risk.
        information: J, the mean over tuples of min(I_pair, I_minus + I_plus).
        gamma: a number in (0, 1).
        constant: C in (0, log 2). By default the best is taken.

    >>> round(float(variance(0.1, 0.02, 0.05)), 4)
    0.2067
    """
    if isinstance(gamma, int | float) and not 0 < gamma < 1:
        raise ValueError(f"gamma must lie strictly between 0 and 1, but is {gamma}.")
    loss_variance = train_risk - (1 - gamma**2) * mean_square_risk
    return fast_rate(loss_variance / gamma**2, information, constant=constant)


def interpolating(information: Values) -> Values:
    """Theorem 4.3: I / log 2, for 0/1 losses with L_n = 0.

    Over a random supersample this equals the risk; at a fixed one it bounds it.

    Args:
        information: I, the mean over tuples of I_difference.

    >>> round(float(interpolating(0.05)), 4)
    0.0721
    """
    return information / np.log(2)


def single_loss(minus_information: Values, plus_information: Values) -> Values:
    """Theorems D.1 and D.2: (sqrt(2 I_minus) + sqrt(2 I_plus)) / 2, to average over tuples.

    With Pinsker's constant, this is half of what the paper prints.

    Args:
        minus_information: I_minus, of one tuple.
        plus_information: its I_plus.

    >>> round(float(single_loss(0.02, 0.08)), 4)
    0.3
    """
    return (square_root(minus_information) + square_root(plus_information)) / 2


def binary_js(train_risk: Values, information: Values) -> Values:
    """The binary Jensen-Shannon bound of Dong et al. (ICML 2025).

    It is the largest L with phi(L_n, L) + phi(1 - L_n, 1 - L) <= I, less L_n, with phi as in `fast_rate`.

    Args:
        train_risk: the mean training loss, L_n.
        information: I, the mean over tuples of I_minus + I_plus.

    >>> round(float(binary_js(0.1, 0.05)), 4)
    0.1711
    """
    right = 1 - train_risk

    def divergence(gap: Values) -> Values:
        return phi(train_risk, train_risk + gap) + phi(right, right - gap)

    return largest(divergence, information, right)


def two_sided_fast_rate(train_risk: Values, information: Values) -> Values:
    """The fast rate for the loss and for one less the loss at once.

    It is the largest L with max(phi(L_n, L), phi(1 - L_n, 1 - L)) <= I, less L_n, with phi as in `fast_rate`.

    Args:
        train_risk: the mean training loss, L_n.
        information: I, the mean over tuples of I_difference.

    >>> round(float(two_sided_fast_rate(0.1, 0.05)), 4)
    0.1942
    """
    right = 1 - train_risk
    of_loss = fast_rate(train_risk, information)
    of_complement = largest(lambda gap: phi(right, right - gap), information, right)
    return namespace(train_risk, information).minimum(of_loss, of_complement)


def input_output_square_root(information: Values, k: int = 1) -> Values:
    """Theorems 3.1 and 3.2: sqrt(I / 2k), to average over the subsets u of the training set.

    Args:
        information: I(W; Z_u), between the hypothesis and the samples of one subset.
        k: the number of disjoint tuples in a subset u, which has km samples.

    >>> round(float(input_output_square_root(2.0, k=100)), 4)
    0.1
    """
    return square_root(information / (4 * k))


def input_output_kl(train_risk: Values, information: Values, k: int = 1) -> Values:
    """Theorem 3.3: the largest L with d(L_n || L) <= I / k, less L_n.

    Args:
        train_risk: the mean training loss, L_n.
        information: the mean over subsets u of I(W; Z_u), between the hypothesis and their samples.
        k: the number of disjoint tuples in a subset u, which has km samples.

    >>> round(float(input_output_kl(0.1, 2.0, k=100)), 4)
    0.0704
    """
    return largest(lambda gap: kl(train_risk, train_risk + gap), information / k, 1 - train_risk)


def cmi_square_root(information: Values, k: int = 1) -> Values:
    """Theorems 3.5 and 3.6: sqrt(2 I / k), to average over subsets u and supersamples.

    Args:
        information: I(W; S_u) at one supersample, between the hypothesis and one subset's mask bits.
        k: the number of disjoint tuples in a subset u, which has km samples.

    >>> round(float(cmi_square_root(2.0, k=100)), 4)
    0.2
    """
    return square_root(information / k)


def cmi_binary_kl(train_risk: Values, information: Values, k: int = 1) -> Values:
    """Theorem 3.7: the largest L <= 1 with d(L_n || (L_n + L) / 2) <= I / k, less L_n.

    Args:
        train_risk: the mean training loss, L_n.
        information: the mean over subsets u of I(W; S_u | supersample), for the hypothesis W and the mask S.
        k: the number of disjoint tuples in a subset u, which has km samples.

    >>> round(float(cmi_binary_kl(0.1, 2.0, k=100)), 4)
    0.1408
    """
    return binary_kl(train_risk, information / k)


def cmi_fast_rate(
    train_risk: Values, information: Values, k: int = 1, *, constant: Values | None = None
) -> Values:
    """Theorem 3.10: `fast_rate` at J = I / k.

    Args:
        train_risk: the mean training loss, L_n.
        information: the mean over subsets u of I(W; S_u | supersample), for the hypothesis W and the mask S.
        k: the number of disjoint tuples in a subset u, which has km samples.
        constant: C in (0, log 2). By default the best is taken.

    >>> round(float(cmi_fast_rate(0.1, 2.0, k=100)), 4)
    0.1102
    """
    return fast_rate(train_risk, information / k, constant=constant)


def linear_slope(constant: Values) -> Values:
    """The least C1 that Theorem 3.9 allows at C2 = `constant`; infinite where none does.

    It is the smaller root of (C1^2 + 2 C1 + 2)(e^C2 - 1 - C2) = C1 C2.
    """
    xp = namespace(constant)
    excess = xp.expm1(constant) - constant
    middle = constant - 2 * excess
    discriminant = middle**2 - 8 * excess**2
    smaller_root = 4 * excess / (middle + xp.sqrt(xp.abs(discriminant)))
    return xp.where((discriminant >= 0) & (middle > 0), smaller_root, np.inf)


def cmi_linear(train_risk: Values, information: Values) -> Values:
    """Theorem 3.9, for m = 1: C1 L_n + I / C2, at the best of 4,096 admissible pairs of constants.

    Args:
        train_risk: the mean training loss, L_n.
        information: the mean over rows i of I(W; S_i | supersample).

    >>> round(float(cmi_linear(0.1, 0.02)), 4)
    0.1203
    """
    xp = namespace(train_risk, information)
    constants = np.geomspace(1e-6, 0.5, 4096)
    constants = constants[np.isfinite(linear_slope(constants))]
    of_risk = xp.asarray(train_risk)[..., None] * linear_slope(constants)
    of_information = xp.asarray(information)[..., None] / constants
    return (of_risk + of_information).min(-1)


def input_output_wasserstein(distance: Values, lipschitz: Values = 1.0) -> Values:
    """Theorem D.3: the Lipschitz constant times the distance.

    Args:
        distance: the mean Wasserstein distance between the laws of W given Z_u and of W.
        lipschitz: the Lipschitz constant of the loss in the hypothesis.

    >>> round(float(input_output_wasserstein(0.1, lipschitz=2.0)), 4)
    0.2
    """
    return lipschitz * distance


def cmi_wasserstein(distance: Values, lipschitz: Values = 1.0) -> Values:
    """Theorem D.4: twice the Lipschitz constant times the distance.

    Args:
        distance: the mean Wasserstein distance between the laws of W with and without S_u, given the
            supersample.
        lipschitz: the Lipschitz constant of the loss in the hypothesis.

    >>> round(float(cmi_wasserstein(0.1, lipschitz=2.0)), 4)
    0.4
    """
    return 2 * lipschitz * distance
