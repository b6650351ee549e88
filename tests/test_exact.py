import itertools
import json

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SAMPLES
from hypothesis import given, settings
from hypothesis import strategies as st

import genbound_jax as gb
from genbound_jax import bounds

pytestmark = pytest.mark.usefixtures("quick_compilation")
PROBLEMS = json.loads((SAMPLES / "exact.json").read_text())["problems"]
each_problem = pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)
KINDS = {"delta": "difference", "pair": "pair", "minus": "minus", "plus": "plus"}
TERMS = {
    "f_oracle_mi": "f_information",
    "f_solved_mi": "f_information_solved",
    "f_mi_l1": "f_information_l1",
    "f_hellinger": "f_hellinger",
    "f_js": "f_jensen_shannon",
    "cs_mi": "cs_information",
    "cs_hellinger": "cs_hellinger",
    "cs_js": "cs_jensen_shannon",
    "cs_chi": "cs_chi_square",
}
INFORMATIONS = (
    {f"I_{a}": b for a, b in KINDS.items()}
    | {f"CI_{a}": f"conditional_{b}" for a, b in KINDS.items()}
    | {"I_all": "all_losses"}
)


def agree(ours, theirs):
    for name, value in ours.items():
        assert value == pytest.approx(theirs[name], abs=1e-7), name


@each_problem
def test_prediction_based_values_match_the_enumerated_file(problem):
    result = gb.solve_exact(problem)
    information, risk, square = result["information"], result["train_risk"], result["mean_square_train_risk"]
    gap, bound_on_risk = (
        {name: bound[key] for name, bound in result["bounds"].items()} for key in ("gap", "risk")
    )
    agree(
        {
            "L_n": risk,
            "L": result["test_risk"],
            "gen": result["gap"],
            "E_LZ_sq": square,
            "I_min": information["least"],
        },
        problem,
    )
    agree({theirs: information[ours] for theirs, ours in INFORMATIONS.items()}, problem["means"])
    agree({f"I_{a}": information[f"pooled_{b}"] for a, b in KINDS.items() if a != "minus"}, problem["pooled"])
    binary = "variance" in gap
    ours = {theirs: gap[name] for theirs, name in TERMS.items()} | {
        "thm4.1": gap["all_losses"],
        "thm4.2": gap["square_root"],
        "thm4.3_delta": gap.get("interpolating"),
        "thm4.3_pair": bounds.interpolating(information["pair"]) if binary else None,
        "thm4.4": gap["conditional_square_root"],
        "thm4.6_opt": gap["fast_rate"],
        "thm4.6_C2=0.3": bounds.fast_rate(risk, information["least"], constant=0.3),
        "thm4.6_interp": gap["fast_rate"] if risk == 0 else None,
        "thm4.7_opt_gamma=0.9": gap.get("variance"),
        "thm4.7_C2=0.3_gamma=0.9": bounds.variance(risk, square, information["least"], constant=0.3)
        if binary
        else None,
        "thm4.8_rhs": information["pair"],
        "thm4.8_risk": bound_on_risk["binary_kl"],
        "thm4.8_risk_single": risk + bounds.binary_kl(risk, 2 * information["plus"]),
        "thmD.1": 2 * gap["single_loss"],
        "thmD.2": 2 * gap["conditional_single_loss"],
        "thmD.5": gap["wasserstein_difference"],
        "thmD.6": gap["wasserstein_single"],
        "js_risk": bound_on_risk["binary_js"],
    }
    assert set(ours) == set(problem["bounds"])
    agree(ours, problem["bounds"])
    names = (
        TERMS
        | INFORMATIONS
        | {"u": "rows", "train": "train", "test": "test", "W_delta": "wasserstein_difference"}
    )
    for one, theirs in zip(result["tuples"], problem["tuples"], strict=True):
        agree({key: one[name] for key, name in names.items()}, theirs)


@each_problem
def test_hypothesis_based_values_match_for_each_k(problem):
    result = gb.solve_exact(problem)
    assert set(result["by_k"]) == set(problem["by_k"])
    for k, part in result["by_k"].items():
        bound, information = part["bounds"], part["information"]
        ours = {
            "thm3.2": bound["input_output_square_root"]["gap"],
            "thm3.3_rhs": information["input_output"] / int(k),
            "thm3.3_risk": bound["input_output_kl"]["risk"],
            "thm3.6": bound["cmi_square_root"]["gap"],
            "thm3.7_rhs": information["cmi"] / int(k),
            "thm3.7_risk": bound["cmi_binary_kl"]["risk"],
            "thm3.10_opt": bound["cmi_fast_rate"]["gap"],
            "thm3.10_C2=0.3": bounds.cmi_fast_rate(
                result["train_risk"], information["cmi"], int(k), constant=0.3
            ),
            "thmD.3_discrete": bound["input_output_wasserstein"]["gap"],
            "thmD.4_discrete": bound["cmi_wasserstein"]["gap"],
        }
        agree(ours, problem["by_k"][k])
        names = {
            "u": "rows",
            "I_WZ": "input_output",
            "CMI": "cmi",
            "TV_WZ": "input_output_total_variation",
            "TV_WS": "cmi_total_variation",
        }
        for one, theirs in zip(part["subsets"], problem["by_k"][k]["subsets"], strict=True):
            agree({key: one[name] for key, name in names.items()}, theirs)


@each_problem
def test_a_fixed_supersample_matches(problem):
    tuples = gb.solve_exact(problem, supersample=problem["fixed"]["supersample"])["tuples"]
    names = {f"I_{a}": b for a, b in KINDS.items()} | {"train": "train", "test": "test"}
    agree({key: [one[name] for one in tuples] for key, name in names.items()}, problem["fixed"])


def simulate(problem, supersamples, masks):
    """The losses of a deterministic finite learner, as a function of one tuple."""
    base, n, m = len(problem["mu"]), problem["n"], problem["m"]
    trained = np.where(masks, supersamples[:, None, :, 1], supersamples[:, None, :, 0])
    hypotheses = np.argmax(problem["algorithm_table"], 1)[trained @ base ** np.arange(n)[::-1]]
    outputs = np.broadcast_to(hypotheses[..., None, None], (*masks.shape, 2))
    table = jnp.array(problem["loss_table"])
    return gb.tuple_losses(
        lambda w, z: table[w[0], z @ base ** np.arange(m)[::-1]], outputs, supersamples, m=m
    )


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
@each_problem
def test_the_estimator_converges_and_is_exact_with_every_mask(problem):
    supersample = np.array([problem["fixed"]["supersample"]])
    exact = gb.solve_exact(problem, supersample=supersample[0])
    every = np.array([list(itertools.product((0, 1), repeat=4))])
    report = gb.estimate(every, simulate(problem, supersample, every), bounds="all", grid=5)
    assert len(report.bounds) >= 17
    for name, bound in report.bounds.items():
        assert bound.gap == pytest.approx(exact["bounds"][name]["gap"], abs=1e-5), name
    errors = []
    for k2 in (20, 4000):
        masks = gb.draw_design(0, pool_size=8, n=4, k1=1, k2=k2, antithetic=False).masks
        sampled = gb.estimate(masks, simulate(problem, supersample, masks), grid=5)
        errors.append(
            max(abs(value - exact["information"][kind]) for kind, value in sampled.information.items())
        )
    assert errors[1] < min(errors[0], 0.01)


@pytest.mark.slow
@pytest.mark.usefixtures("plug_in_only")
def test_pooling_over_random_supersamples_converges_to_the_unconditional_information():
    problem, rng = PROBLEMS["memoriser_m2"], np.random.default_rng(0)
    masks = gb.draw_design(0, pool_size=8, n=4, k1=3000, k2=2).masks
    losses = simulate(problem, rng.choice(3, (3000, 4, 2), p=problem["mu"]), masks)
    report = gb.estimate(masks, losses, pool="supersamples")
    assert report.information["difference"] == pytest.approx(problem["means"]["I_delta"], abs=0.005)


def random_problem(seed):
    rng = np.random.default_rng(seed)
    n, hypotheses = rng.integers(1, 5), rng.integers(2, 5)
    m, values = rng.integers(1, min(n, 3) + 1), 2 if n == 4 else rng.integers(2, 4)
    losses = rng.random((hypotheses, values**m))
    return {
        "n": int(n),
        "m": int(m),
        "mu": rng.dirichlet(np.ones(values)),
        "loss_table": losses.round() if seed % 2 else losses.round(1),
        "algorithm_table": rng.dirichlet(np.full(hypotheses, rng.choice([0.02, 1])), values**n),
    }


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.booleans())
def test_random_problems_violate_no_bound_and_k_1_is_best(seed, fixed):
    problem = random_problem(seed)
    supersample = np.random.default_rng(seed).integers(2, size=(problem["n"], 2)) if fixed else None
    result = gb.solve_exact(problem, supersample=supersample)
    for part in (result, *result["by_k"].values()):
        for name, bound in part["bounds"].items():
            assert bound["gap"] >= result["gap"] - 2e-7, name
    # Propositions 3.4 and 3.8.
    for smaller, larger in itertools.pairwise(result["by_k"].values()):
        for name in smaller["bounds"].keys() & larger["bounds"].keys():
            assert smaller["bounds"][name]["gap"] <= larger["bounds"][name]["gap"] + 2e-7, name


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_theorem_4_3_is_an_equality_for_interpolating_learners(seed):
    rng = np.random.default_rng(seed)
    seen = [[value in sequence for value in range(3)] for sequence in itertools.product(range(3), repeat=3)]
    known = np.arange(8)[:, None] >> np.arange(3) & 1
    losses = (1 - known[:, :, None] * known[:, None]).reshape(8, 9) * (rng.random((8, 9)) < 0.7)
    problem = {
        "n": 3,
        "m": 2,
        "mu": rng.dirichlet(np.ones(3)),
        "loss_table": losses,
        "algorithm_table": np.eye(8)[np.dot(seen, [1, 2, 4])],
    }
    result = gb.solve_exact(problem)
    assert result["train_risk"] == 0 < result["test_risk"]
    for kind in ("difference", "pair"):
        assert bounds.interpolating(result["information"][kind]) == pytest.approx(
            result["test_risk"], abs=1e-10
        )


COIN = {
    "n": 1,
    "m": 1,
    "mu": [0.5, 0.5],
    "loss_table": [[0, 1], [0, 0]],
    "algorithm_table": [[0.5, 0.5], [0, 1]],
}


def test_counterexample_one_loss_is_not_enough_at_a_fixed_supersample():
    result = gb.solve_exact(COIN, supersample=[[1, 0]])
    assert result["gap"] == 0.25 and result["information"]["plus"] == 0
    assert result["bounds"]["interpolating"]["gap"] == pytest.approx(0.311, abs=5e-4)
    assert min(bound["gap"] for bound in result["bounds"].values()) >= 0.25 - 1e-12


def test_the_command(genbound, tmp_path):
    (tmp_path / "p.json").write_text(json.dumps(COIN))
    assert json.loads(genbound("exact", tmp_path / "p.json", "--json").out) == gb.solve_exact(COIN)
    assert "cmi_fast_rate" in genbound("exact", tmp_path / "p.json").out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"n": 14}, "too large"),
        ({"n": 10**9}, "too large"),
        ({"m": 2}, "m must"),
        ({"mu": [0.5, 0.6]}, "sum to 1"),
        ({"loss_table": [[0, 2], [0, 0]]}, "[0, 1]"),
        ({"loss_table": [[0, 1], [0]]}, "one shape"),
        ({"algorithm_table": [[1, 0]]}, "has shape"),
        ({"mu": None}, "mu"),
    ],
)
def test_bad_problems(genbound, tmp_path, change, cause):
    (tmp_path / "p.json").write_text(json.dumps(COIN | change))
    assert cause in genbound("exact", tmp_path / "p.json", status=2).err
