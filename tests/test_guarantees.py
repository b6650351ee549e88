"""Every guarantee, by every entrance to which it applies."""

import dataclasses
import json
import re
import shutil

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pandas as pd
import pytest
from helpers import snapshot

import genbound_jax as gb

pytestmark = pytest.mark.usefixtures("quick_compilation")
SIZE = 60
SECRETS = np.array(["secret-a@example.org", "secret-b@example.org"])
X = np.random.default_rng(0).normal(size=(SIZE, 3))
Y = (X[:, 0] > 0).astype(int)


@dataclasses.dataclass(frozen=True)
class Case:
    """What a user brings. Each entrance spells it in its own way."""

    x: np.ndarray = dataclasses.field(default_factory=X.copy)
    y: np.ndarray = dataclasses.field(default_factory=Y.copy)
    patients: np.ndarray | None = None
    names_groups: bool = False
    setting: int = 1
    diverges: bool = False
    k2: int = 4

    def frame(self):
        frame = pd.DataFrame(self.x, columns=["u", "v", "w"])
        return frame if self.patients is None else frame.assign(patient_id=self.patients)

    def groups(self):
        return self.patients if self.names_groups else None

    def in_jax(self):
        scale = np.nan if self.diverges else float(self.setting)
        return (
            lambda key, train: scale * (2 * train[1] - 1) @ train[0],
            lambda weights, samples: jnp.outer(samples[0] @ weights, jnp.array([-1, 1])),
        )

    def in_python(self):
        scale = np.nan if self.diverges else self.setting

        def fit(seed, train):
            return scale * np.where(train[1] == SECRETS[1], 1, -1) @ train[0][["u", "v", "w"]].to_numpy()

        def predict(weights, samples):  # One label is never predicted, which a note may want to say.
            return np.where(samples[0][["u", "v", "w"]].to_numpy() @ weights > 0, SECRETS[1], "unsure")

        return fit, predict


def _study(case, learner, data, out, **options):
    sizes = {"k1": 2, "k2": case.k2, "groups": case.groups()}
    return gb.study(0, {"mine": learner}, data, loss="zero_one", out=out, **sizes, **options)[0]


def _sweep(case, learner, data, out, **options):
    design = gb.draw_design(0, pool_size=SIZE, n=0.8, k1=2, k2=case.k2, groups=case.groups())
    outputs = gb.sweep(0, *learner, data, design, out=out, **options)
    return design, gb.tuple_losses("zero_one", outputs, data[1][design.indices])


def study_in_jax(case, out, genbound):
    return _study(case, case.in_jax(), (case.x, case.y), out)


def study_in_python(case, out, genbound):
    return _study(case, case.in_python(), (case.frame(), SECRETS[case.y]), out, jit=False)


def sweep_in_jax(case, out, genbound):
    report = gb.estimate(*_sweep(case, case.in_jax(), (case.x, case.y), out))
    gb.save_reports(out, [report])
    return report


def sweep_in_python(case, out, genbound):
    report = gb.estimate(*_sweep(case, case.in_python(), (case.frame(), SECRETS[case.y]), out, jit=False))
    gb.save_reports(out, [report])
    return report


def vmapped_grid(case, out, genbound):
    design = gb.draw_design(0, pool_size=SIZE, n=0.8, k1=2, k2=case.k2, groups=case.groups())
    (fit, predict), data = case.in_jax(), (jnp.asarray(case.x), case.y)

    def outputs(scale):
        return gb.functional.sweep(0, lambda *given: scale * fit(*given), predict, data, design)

    scales = jnp.array([1.0, 2.0])
    losses = gb.tuple_losses("zero_one", jax.jit(jax.vmap(outputs))(scales), case.y[design.indices])
    report, _ = gb.estimate_grid(design, losses, params={"scale": scales})
    gb.save_reports(out, [report])
    return report


def _command(genbound, *arguments):
    """A command's refusal is raised, as that of a function is."""
    try:
        return genbound(*arguments)
    except AssertionError as failure:
        assert "assert 2 == 0" in str(failure)
        raise ValueError(str(failure)) from None


def run_command(case, out, genbound):
    table = out.with_suffix(".csv")
    case.frame().assign(kind=SECRETS[case.y]).to_csv(table, index=False)
    flags = ["--n", 0.8, "--m", 1, "--k1", 2, "--k2", case.k2, "--epochs", case.setting]
    flags += ["--optimizer", "sgd", "--learning-rate", 1e30 if case.diverges else 0.1]
    flags += ["--groups", "patient_id"] if case.names_groups else []
    _command(genbound, "run", "table", "--data", table, "--label", "kind", "--out", out, *flags)
    return gb.load_reports(out)[-1]


def _measured_again(entrance):
    def measure_again(case, out, genbound):
        runs = out.with_name(f"{out.name}-runs")
        shutil.rmtree(runs, ignore_errors=True)
        entrance(case, runs, genbound)
        _command(genbound, "estimate", runs, "--loss", "zero_one", "--out", out)
        return gb.load_reports(out)[-1]

    return measure_again


def certify(case, out, genbound):
    scores = case.x * (np.nan if case.diverges else 1)
    return gb.certify(gb.tuple_losses("zero_one", scores[:, :2], case.y), groups=case.groups())


TRAINING = {
    "study in JAX": study_in_jax,
    "study in Python": study_in_python,
    "sweep in JAX": sweep_in_jax,
    "sweep in Python": sweep_in_python,
    "genbound run": run_command,
}
REPORTING = TRAINING | {
    "genbound estimate of a study": _measured_again(study_in_python),
    "genbound estimate of a sweep": _measured_again(sweep_in_python),
    "genbound estimate of a run": _measured_again(run_command),
}
ENTRANCES = REPORTING | {"certify": certify, "a vmapped grid": vmapped_grid}


def assert_every_view_says(result, kind, out):
    (note,) = [note for note in result.notes if note.kind == kind]
    assert note.severity == "serious" and note in " ".join(repr(result).split())
    if isinstance(result, gb.Report):
        reports = gb.load_reports(out)
        views = {"print": repr(reports), "notebook": reports._repr_html_()}
        views |= {name: text for name, text in shared_files(out).items() if name != "samples.csv"}
        words = re.search(r"([a-z]+ ){4}", note)[0]  # Each view escapes other characters in its own way.
        assert [name for name, view in views.items() if words not in " ".join(view.split())] == []


def shared_files(out):
    paths = [*gb.export_reports(out), out / "results.json"]
    return {path.name: path.read_text() for path in paths if path.suffix not in (".png", ".pdf")}


def refused_untouched(enter, case, out, cause):
    before = snapshot(out) if out.exists() else {}
    with pytest.raises(ValueError, match=cause):
        enter(case, out)
    assert (snapshot(out) if out.exists() else {}) == before


def stale_runs_are_refused(enter, out):
    first = enter(Case(), out)
    refused_untouched(enter, Case(setting=2), out, "made with|other settings")
    refused_untouched(enter, Case(x=X + 1), out, "other data|other settings")
    assert enter(Case(), out).gap == first.gap


def reports_of_other_data_are_not_compared(enter, out):
    first, other = enter(Case(), out), enter(Case(x=X[::-1]), out.with_name("other"))
    assert gb.compare(first, first)["gap"].difference == 0
    with pytest.raises(ValueError, match="data"):
        gb.compare(first, other)


def copies_are_noticed(enter, out):
    twice = np.arange(SIZE) // 2
    rounding = 1e-8 * np.random.default_rng(1).normal(size=X.shape)
    assert_every_view_says(enter(Case(x=X[twice] + rounding, y=Y[twice]), out), "duplicates", out)
    assert "duplicates" not in [note.kind for note in enter(Case(), out.with_name("clean")).notes]


def divergence_is_told(enter, out):
    assert_every_view_says(enter(Case(diverges=True), out), "diverged", out)


def labels_stay_private(enter, out):
    enter(Case(), out)
    assert [name for name, text in shared_files(out).items() if "secret-" in text] == []


def groups_are_held_out_whole(enter, out):
    result = enter(Case(patients=np.arange(SIZE) // 2, names_groups=True), out)
    if isinstance(result, gb.Report):
        assert result.per_group == 2 and result.n + result.row_count == SIZE // 2
    else:
        assert result.effective_samples == SIZE // 2


def hidden_groups_do_not_pass_in_silence(enter, out):
    try:
        result = enter(Case(patients=np.arange(SIZE) // 2), out)
    except ValueError as refusal:
        assert "patient_id" in str(refusal)
    else:
        assert_every_view_says(result, "hidden_groups", out)


def too_much_work_is_refused_at_once(enter, out):
    refused_untouched(enter, Case(k2=10**7), out, "k2")


def the_users_files_stay(enter, out):
    out.mkdir()
    mine = {"results.json": json.dumps({"mine": 1}), "bounds.tex": "my table", "notes.txt": "my notes"}
    for name, text in mine.items():
        (out / name).write_text(text)
    with pytest.raises(ValueError, match=r"results\.json"):
        enter(Case(), out)
    assert (out / "results.json").read_text() == mine.pop("results.json")
    (out / "results.json").unlink()
    enter(Case(), out)
    gb.export_reports(out)
    assert {name: (out / name).read_text() for name in mine} == mine


# A JAX learner takes arrays of numbers, so it has neither labels in text nor named columns.
WITH_TABLES = [name for name in REPORTING if "JAX" not in name]
# The data of two sweeps may be two encodings of the same samples, so their reports can always be compared.
WITH_A_POOL = [name for name in REPORTING if "sweep" not in name]
GUARANTEES = {
    stale_runs_are_refused: TRAINING,
    reports_of_other_data_are_not_compared: [*WITH_A_POOL, "a vmapped grid"],
    copies_are_noticed: ENTRANCES,
    divergence_is_told: ENTRANCES,
    labels_stay_private: WITH_TABLES,
    groups_are_held_out_whole: ENTRANCES,
    hidden_groups_do_not_pass_in_silence: WITH_TABLES,
    too_much_work_is_refused_at_once: TRAINING,
    the_users_files_stay: REPORTING,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(diverged|bounds-2)")
@pytest.mark.parametrize(
    ("guarantee", "entrance"),
    [(guarantee, entrance) for guarantee, entrances in GUARANTEES.items() for entrance in entrances],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_a_guarantee_holds_by_an_entrance(guarantee, entrance, tmp_path, genbound):
    with joblib.parallel_config(n_jobs=1):
        guarantee(lambda case, out: ENTRANCES[entrance](case, out, genbound), tmp_path / "out")
