"""The built-in tasks and experiments, end to end."""

import json

import jax
import numpy as np
import plain
import pytest
from PIL import Image

import genbound_jax as gb
from benchmarks.training import train_in_memory
from experiments import constants, label_noise, published, synthetic, tightest
from genbound_jax.report.values import REPORT_FORMAT
from genbound_jax.tasks import anchors
from genbound_jax.tasks.defaults import load_task, with_defaults
from genbound_jax.tasks.descent import Optimizer
from genbound_jax.tasks.flags import RunFlags
from genbound_jax.tasks.task import flip_labels


@pytest.mark.slow
def test_the_synthetic_experiment(tmp_path, capsys):
    synthetic.main(["--n", "20", "100", "--m", "1", "3", "--k1", "2", "--k2", "10", "--out", str(tmp_path)])
    results, printed = json.loads((tmp_path / "results.json").read_text()), capsys.readouterr()
    assert (results["format"], results["config"]["protocol"]) == (REPORT_FORMAT, "default")
    assert "fast_rate" in printed.out and "small scale" in printed.err and " left" in printed.err
    small, large = results["cells"][::2], results["cells"][1::2]
    for few, many in zip(small, large, strict=True):
        assert few["train_risk"] < 0.1 and 0 < many["gap"] < few["gap"] <= few["bounds"]["fast_rate"]["gap"]
    assert Image.open(tmp_path / "figure4.png").width > 800 and (tmp_path / "figure4.pdf").exists()


@pytest.mark.slow
def test_the_published_protocol_is_near_table_1(tmp_path, capsys):
    synthetic.main(["--protocol", "published", "--n", "20", "60", "--out", str(tmp_path)])
    assert json.loads((tmp_path / "results.json").read_text())["config"]["protocol"] == "published"
    assert "0.09701 / 0.09679" in capsys.readouterr().out
    for report in gb.load_reports(tmp_path):
        ours = (report.bounds["fast_rate"].gap, report.bounds["variance"].gap)
        assert ours == pytest.approx(published.TABLE_1[report.m][published.SIZES.index(report.n)], rel=0.3)
        assert ours[0] >= ours[1]


@pytest.mark.data
def test_the_published_threshold_gives_the_losses_of_the_authors_code(real_data):
    runs, theirs = (
        np.load(real_data / "cases" / "runs" / f"{name}_n20.npz") for name in ("embeddings", "m2")
    )
    task = published.load("synthetic", RunFlags())
    np.testing.assert_array_equal(task.design(20).masks[0], runs["masks"])
    tuples, _ = published._kept_tuples(20, 2, 0)
    for role, name in enumerate(("train_losses", "test_losses")):
        half = runs["embeddings"][np.arange(200)[:, None], np.arange(20), runs["masks"] ^ role]
        ours = published._losses(half, runs["labels"][:, 0], tuples)
        assert (ours != theirs[name][:, *tuples.T]).mean() < 1e-4


@pytest.mark.slow
def test_figures_1_and_2(tmp_path):
    constants.main(tmp_path)
    tightest.main(tmp_path)
    assert all(np.asarray(Image.open(tmp_path / f"figure{number}.png")).std() > 10 for number in (1, 2))


@pytest.mark.slow
def test_sgld_bounds_along_training(genbound, tmp_path):
    flags = ("--n", 20, "--m", 2, "--k1", 1, "--k2", 4, "--epochs", 5, "--report-every", 2, "--out", tmp_path)
    assert "sgld_kl" in genbound("run", "synthetic", "--optimizer", "sgld", *flags).out
    reports = gb.load_reports(tmp_path)
    assert [report.epoch for report in reports] == [2, 4, 5]
    assert (np.diff([report.sgld["valid"]["mean"] for report in reports]) > 0).all()
    assert reports[0].sgld["fitted_information"] == pytest.approx(32 * np.log(2))
    assert len(json.loads(genbound("estimate", tmp_path, "--json").out)["cells"]) == 3


def test_the_published_noise_schedules():
    textbook, authors = (Optimizer("sgld", 0.004, sgld_noise=name) for name in ("textbook", "authors"))
    assert textbook._published_noise(0) == pytest.approx((2 * 0.004 / 100) ** 0.5)
    assert authors._published_noise(1000) == pytest.approx(
        (2 * 0.004 * 0.9**10 / 4000) ** 0.5 / 4000, rel=1e-5
    )


def test_training_and_scaling_never_see_the_held_out_half():
    rng, flags = np.random.default_rng(0), with_defaults("table", RunFlags(data="", epochs=5))
    x, labels = rng.normal(size=(40, 3)).astype(np.float32) * [1, 100, 0], np.arange(40) % 2
    design = gb.draw_design(0, pool_size=40, n=20, k1=1, k2=2)
    changed = x.copy()
    changed[design.test_indices[0, 0]] += 1000

    def on_training_half(features):
        program, data, rows = anchors.anchor_setup((features, labels), 2, 20, 2, flags, anchors.Inputs())
        outputs = train_in_memory(0, program, data, design, rows=rows).outputs["embeddings"]
        return outputs[0, 0, 0, np.arange(20), design.masks[0, 0]]

    assert np.isfinite(on_training_half(x)).all()
    np.testing.assert_array_equal(on_training_half(x), on_training_half(changed))


@pytest.mark.slow
def test_the_table_task_trains_on_every_sample_of_its_groups_and_on_no_other(tmp_path):
    rng = np.random.default_rng(0)
    rows = [f"{rng.normal():.3f},{rng.normal():.3f},p{row // 3},c{row % 2}" for row in range(36)]
    (tmp_path / "t.csv").write_text("\n".join(["a,b,patient,y", *rows]))
    flags = RunFlags(data=str(tmp_path / "t.csv"), label="y", groups="patient", k1=1, k2=2, epochs=5)
    task = load_task("table", flags)
    design = task.design(6)
    train, held_out = design.train_indices[0, 0], design.test_indices[0, 0]
    assert len(train) == 18 and not set(train // 3) & set(held_out // 3)
    program, (features, labels), rows = task.setup(6, 1, task.flags, None)

    def first_output(flipped):
        changed = np.where(np.isin(np.arange(36), flipped), 1 - labels, labels)
        return train_in_memory(0, program, (features, changed), design, rows=rows).outputs["logits"][0, 0]

    np.testing.assert_array_equal(first_output(held_out), first_output([]))
    assert all((first_output([sample]) != first_output([])).any() for sample in train)


@pytest.mark.slow
def test_a_table_gives_one_result_from_npz_and_csv(genbound, tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(60) % 3
    features = (rng.normal(size=(60, 2)) + labels[:, None]).round(2)
    np.savez(tmp_path / "t.npz", features=features, label=labels * 2**40)
    (tmp_path / "t.csv").write_text(
        "a;b;y\n"
        + "".join(f"{a};{b};c{y}\n" for (a, b), y in zip(features, labels, strict=True)).replace(".", ",")
    )
    flags = ("run", "table", "--m", 1, "--k1", 1, "--k2", 6, "--epochs", 30)
    genbound(*flags, "--data", tmp_path / "t.npz", "--out", tmp_path / "a")
    genbound(*flags, "--data", tmp_path / "t.csv", "--label", "y", "--out", tmp_path / "b")
    assert gb.load_reports(tmp_path / "a") == gb.load_reports(tmp_path / "b")
    assert (
        "must be held out"
        in genbound(*flags, "--data", tmp_path / "t.npz", "--n", 60, "--out", tmp_path / "c", status=2).err
    )
    assert "--label COLUMN" in genbound(*flags, "--data", tmp_path / "t.csv", status=2).err
    np.savez(tmp_path / "t.npz", features=features + 1, label=labels)
    assert (
        "data_digest" in genbound(*flags, "--data", tmp_path / "t.npz", "--out", tmp_path / "a", status=2).err
    )
    assert not (tmp_path / "c").exists()


@pytest.mark.slow
def test_a_task_that_diverges_says_so(genbound, tmp_path):
    flags = ("--n", 20, "--m", 1, "--k1", 1, "--k2", 2, "--learning-rate", 1e38, "--out", tmp_path)
    assert "2 of 2 runs diverged" in genbound("run", "synthetic", *flags).err
    assert gb.load_reports(tmp_path)[0].test_risk == 1


@pytest.mark.data
@pytest.mark.slow
def test_the_gap_and_bounds_fall_with_n_on_real_digits(genbound, real_data, tmp_path):
    flags = ("--n", 75, 250, "--m", 3, "--k2", 4, "--out", tmp_path)
    genbound("run", "table", "--data", real_data / "data" / "mnist_4_9.npz", *flags)
    few, many = gb.load_reports(tmp_path)
    assert 0 < many.gap < few.gap and all(
        many.bounds[name].gap < bound.gap for name, bound in few.bounds.items()
    )


@pytest.fixture
def digits(tmp_path):
    rng, labels = np.random.default_rng(0), np.array([4, 9, 7] * 16)
    np.savez(
        tmp_path / "digits.npz", image=rng.integers(256, size=(48, 28, 28), dtype=np.uint8), label=labels
    )
    return tmp_path / "digits.npz"


@pytest.mark.slow
def test_each_cnn_keeps_its_own_batch_statistics(genbound, digits, tmp_path):
    flags = ("run", "mnist", "--data", digits, "--n", 16, "--m", 1, "--k2", 4, "--epochs", 40)
    for size in "12":
        genbound(*flags, "--chunk-size", size, "--out", tmp_path / size)
    (alone,), (together,) = (gb.load_reports(tmp_path / size) for size in "12")
    assert alone.train_risk == 0 and alone.gap > 0.2
    assert plain.numbers(together) == pytest.approx(plain.numbers(alone), abs=1e-6)


@pytest.mark.slow
def test_the_label_noise_experiment_with_sgld(digits, tmp_path, monkeypatch):
    flags = f"--data {digits} --n 8 --k2 2 --epochs 2 --optimizer sgld --label-noise 0.2 --out {tmp_path}"
    monkeypatch.setattr("sys.argv", ["label_noise", *flags.split()])
    label_noise.main()
    (report,) = gb.load_reports(tmp_path / "0.2")
    assert report.bounds["sgld_kl"].vacuous and (tmp_path / "figure6.png").exists()


def test_classes_label_noise_and_the_paper_scale(digits):
    usual, every = (
        load_task("mnist", RunFlags(data=str(digits), classes=classes)) for classes in ((), ("all",))
    )
    assert (usual.size, every.size, usual.describe(None, 3)["label"]) == (32, 48, "4")
    assert np.mean(flip_labels(np.zeros(20_000, int), 3, 0.1, 0) != 0) == pytest.approx(0.1, abs=0.007)
    paper = with_defaults("cifar10", RunFlags(scale="paper"))
    assert (paper.n, paper.k2, paper.backbone) == ((1000, 5000, 20000), 40, "full")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("synthetic", "--n", 3, "--m", 4), "distinct rows"),
        (("synthetic", "--k2", 1), "at least 2 runs"),
        (("synthetic", "--m", 0), "--m"),
        (("synthetic", "--epochs", 0), "--epochs"),
        (("synthetic", "--k1", 10**7), "k1 must"),
        (("synthetic", "--n", 10**9), "n must"),
        (("synthetic", "--seed", -1), "--seed"),
        (("synthetic", "--data", "x"), "--data is for"),
        (("synthetic", "--loss", "pair", "--m", 1, 2), "Choose from zero_one"),
        (("synthetic", "--loss", "retrieval", "--m", 2), "retrieval"),
        (("synthetic", "--m", 9, "--tuples", "all"), "--tuples auto"),
        (("synthetic", "--optimizer", "sgld", "--noise-std", 0), "positive"),
        (("synthetic", "--coordinator", "x"), "--distributed"),
        (("table",), "--data"),
        (("table", "--data", "absent.npz"), "no file"),
        (("clip", "--data", "absent"), "no file"),
    ],
)
def test_bad_flags_end_before_anything_is_written(genbound, tmp_path, flags, cause):
    assert cause in genbound("run", *flags, "--out", tmp_path / "run", status=2).err
    assert not (tmp_path / "run").exists() and not jax.config.jax_enable_x64
