"""What only accelerators and large problems do, held to what a CPU does with small ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
from helpers import draw_masks, finish, leaky_embeddings, start

import genbound_jax as gb
from benchmarks import agreement
from benchmarks.measuring import as_on_an_accelerator
from genbound_jax import devices
from genbound_jax.core import information
from genbound_jax.core.numerics import Compensated
from genbound_jax.counting import eager, fold, planning, source, stream
from genbound_jax.losses import builtin, shortcuts
from genbound_jax.training import sizing

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture
def large(monkeypatch):
    """Small problems take the routes of large ones."""
    monkeypatch.setattr(source, "RESIDENT_FROM", 0)
    monkeypatch.setattr(planning, "SHORTCUT_FROM", 0)
    monkeypatch.setattr(stream, "ON_HOST_UP_TO", 0)


@pytest.mark.slow
def test_the_accelerators_branches_give_the_same_reports():
    expected = {name: agreement.solve(name, as_if_large=False) for name in agreement.PROBLEMS}
    with as_on_an_accelerator():
        for name, figures in expected.items():
            assert agreement.solve(name, as_if_large=True) == pytest.approx(figures, abs=2e-6), name


@pytest.mark.slow
def test_many_uploads_and_dispatches_add_up(large, plug_in_only, monkeypatch):
    masks = draw_masks(9, 2, 6)
    embeddings, labels, thresholds = leaky_embeddings(masks)

    def loss(i, j, rows, columns):
        return plain.tuple_loss(
            "npair", embeddings[i, j, rows, columns], labels[i, rows, columns], thresholds[i, j]
        )

    dense = plain.dense_losses(loss, masks, 4)
    losses = gb.tuple_losses("npair", embeddings, labels, m=4, thresholds=thresholds)
    chosen = np.random.default_rng(0).permuted(np.tile(np.arange(9), (300, 1)), axis=1)[:, :4]
    monkeypatch.setattr(fold, "_MOST_TILES", 2)
    monkeypatch.setattr(shortcuts, "_SMALL_TILE", (5, 5))
    monkeypatch.setattr(shortcuts, "_MOST_SETS", 15)
    monkeypatch.setattr(source.Source, "tile_size", lambda *_: 16)
    with as_on_an_accelerator():
        for tuples, listed in (("all", None), (chosen, list(map(tuple, chosen)))):
            found = plain.numbers(gb.estimate(masks, losses, tuples=tuples))
            assert found == pytest.approx(plain.report(masks, *dense, "none", listed), abs=2e-6)


@pytest.mark.slow
def test_a_pass_on_the_devices_finds_one_odd_loss_and_a_changed_function(large, plug_in_only):
    masks, outputs = draw_masks(200, 1, 2), np.broadcast_to(np.arange(200)[:, None], (1, 2, 200, 2))
    odd = 0.5
    losses = gb.tuple_losses(lambda r: jnp.where((r[0] == 77) & (r[1] == 5), odd, 0.0), outputs, m=2)
    report = gb.estimate(masks, losses, tuples="all", grid=2)
    assert report.grid == 2 and report.train_risk == pytest.approx(0.5 / (200 * 199))
    odd = 3.0
    with pytest.raises(ValueError, match="one is 3"):
        gb.estimate(masks, losses, tuples="all")
    odd = np.nan
    with pytest.raises(ValueError, match="NaN"):
        gb.estimate(masks, losses, tuples="all")


@pytest.mark.slow
def test_downloads_do_not_grow_with_the_tiles(large, monkeypatch):
    downloads, by_pass, to_host, count = [], [], devices.to_host, eager.count

    def watched_count(*arguments):
        downloads.clear()
        sums = count(*arguments)
        by_pass.append(len(downloads))
        return sums

    monkeypatch.setattr(devices, "to_host", lambda tree: downloads.append(1) or to_host(tree))
    monkeypatch.setattr(eager, "count", watched_count)
    for n in (300, 1200):  # There are 22 tiles, and then 352. Single samples have a pass of their own.
        masks = draw_masks(n, 1, 2)
        losses = gb.tuple_losses("auc", masks[..., None] + np.zeros(2), np.arange(2 * n).reshape(n, 2) % 3)
        assert gb.estimate(masks, losses, tuples="all").tuples == n * (n - 1)
    assert by_pass == [1, 1]


def test_sums_of_whole_numbers_stay_exact_past_float32():
    values = np.random.default_rng(0).integers(2**23, size=2**13)
    add = functools.partial(jax.lax.scan, lambda sums, value: (sums.plus(value), None))
    sums, _ = jax.jit(add)(Compensated.zero(np.float32(0)), values.astype(np.float32))
    assert float(sums.rounded) != values.sum() == float(sums.rounded) + float(sums.lost)


@pytest.mark.parametrize("most", [0, 100])
def test_repeats_by_comparing_and_by_sorting(most, monkeypatch):
    monkeypatch.setattr(information, "_COMPARED_RUNS", most)
    codes = np.random.default_rng(0).integers(4, size=(21, 3, 2))
    np.testing.assert_array_equal(information.repeats(jnp.asarray(codes)), (codes[:, None] == codes).sum(1))


@pytest.mark.slow
def test_chunks_follow_the_compiled_peak_and_the_cache(monkeypatch):
    def fit(key, train):
        """Forty large values, of which only a few are alive at a time."""
        state = jnp.outer(jax.random.normal(key, (200,)), train.sum() + jnp.arange(200))
        for _ in range(40):
            state = jnp.tanh(state @ state)[::-1]  # Or a compiler fuses all steps, and shows no peak.
        return state.sum()

    chunks, of = [], sizing.Chunk.of
    monkeypatch.setattr(sizing.Chunk, "of", lambda *sizes: chunks.append(of(*sizes)) or chunks[-1])
    monkeypatch.setattr(sizing, "free_bytes", lambda: 40 * 200 * 200 * 4)
    design = gb.draw_design(0, pool_size=4, n=2, k1=1, k2=100)
    with as_on_an_accelerator():
        gb.sweep(0, fit, lambda total, x: total + x, np.ones(4), design)
    assert chunks[-1].groups == 1 and 5 <= chunks[-1].width <= 32

    def loop(size):
        return jax.make_jaxpr(lambda x: jax.lax.fori_loop(0, 3, lambda _, y: 2 * y, x))(
            np.ones(size, "f")
        ).jaxpr

    assert sizing.cached_width(loop(100)) > 32 > sizing.cached_width(loop(2000)) > 1
    assert sizing.cached_width(loop(80_000)) == 1


def lowers(function, *arguments):
    exported = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments)
    return "callback" not in exported.mlir_module()


@pytest.mark.slow
def test_every_loss_and_a_sweep_with_sgld_lower_for_cuda_and_tpu():
    masks, labels = draw_masks(6, 1, 2), np.arange(12).reshape(6, 2) % 3
    shapes = {
        "classes": (3,),
        "scores": (),
        "embeddings": (4,),
        "views": (2, 4),
        "chances": (3,),
        "values": (),
        "losses": (),
    }

    def every_loss(outputs):
        gaps = []
        for record in builtin.BUILTINS:
            given = labels if record.needs_labels else None
            ranged = {"loss_range": (0, 5), "clip": True} if record.takes_range else {}
            losses = gb.tuple_losses(record.name, outputs[record.reads], given, m=record.least_m, **ranged)
            gaps.append(gb.functional.estimate(masks, losses).bounds["fast_rate"].gap)
        return gaps

    def sweep(images):
        design = gb.functional.draw_design(0, pool_size=12, n=4, k1=1, k2=2)
        return gb.functional.sweep(0, agreement.noisy_fit, agreement.predict, images, design)

    with as_on_an_accelerator():
        assert lowers(
            every_loss, {kind: np.ones((1, 2, 6, 2, *shape), "f") for kind, shape in shapes.items()}
        )
        assert lowers(sweep, np.ones((12, 4, 4, 1), "f"))


@pytest.mark.slow
def test_the_accelerator_command_writes_its_table_and_keeps_its_time(tmp_path):
    table = tmp_path / "table.txt"
    finish(start("--out", table, "--cases", "mlp", module="benchmarks.accelerator"))
    assert all(word in table.read_text() for word in (jax.__version__, "steps a second"))
    _, err = finish(start("--out", table, "--minutes", 0, module="benchmarks.accelerator"), 1)
    assert "agreement" in err and "not run" in table.read_text()
