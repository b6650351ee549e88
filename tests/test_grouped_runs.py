"""Designs of groups with Python learners, in folders, and as jobs."""

import joblib
import numpy as np
import pytest
from helpers import snapshot
from sklearn.svm import SVC

import genbound_jax as gb
from genbound_jax.storage.folder_store import FolderStore
from genbound_jax.storage.jobs import create_jobs

GROUPS = np.repeat(np.arange(20), np.arange(20) % 4 + 1)
POOL = np.arange(len(GROUPS))


@pytest.fixture(autouse=True)
def one_worker():
    with joblib.parallel_config(n_jobs=1):
        yield


def design(k1=2, k2=2, per_group=3):
    return gb.draw_design(0, pool_size=len(POOL), n=8, k1=k1, k2=k2, groups=GROUPS, per_group=per_group)


def halves(drawn, data=POOL, **options):
    """The samples that each run predicted on, and its two halves."""
    learner = lambda seed, train, held_out: (train, held_out), lambda state, samples: samples
    return gb.sweep(0, *learner, data, drawn, jit=False, held_out=True, summarize=tuple, **options)


def test_whole_groups_train_and_the_standing_samples_are_predicted():
    predicted, (train, held_out) = halves(design())
    assert train.shape == (2, 2, 24) and (predicted == design().indices[:, None]).all()
    np.testing.assert_array_equal([train, held_out], [design().train_indices, design().test_indices])
    assert not any(np.isin(GROUPS[train[run]], GROUPS[held_out[run]]).any() for run in np.ndindex(2, 2))


def test_a_precomputed_kernel_has_a_column_for_each_training_sample():
    x, y = np.random.default_rng(0).normal(size=(len(POOL), 3)), POOL % 2
    found, expected = (
        gb.sweep(0, SVC(kernel=kernel), "decision_function", (features, y), design(), jit=False)
        for kernel, features in (("precomputed", x @ x.T), ("linear", x))
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_folder_grows_and_knows_its_groups(tmp_path):
    for sizes in ((2, 2), (1, 4), (3, 4)):
        np.testing.assert_array_equal(halves(design(*sizes), out=tmp_path)[1], halves(design(*sizes))[1])
    stored, changed = snapshot(tmp_path), POOL.copy()
    changed[np.setdiff1d(design(1).training_samples, design(1).indices)[0]] = -1
    with pytest.raises(ValueError, match="other data"):
        halves(design(1), changed, out=tmp_path)
    for other in (design(per_group=2), gb.Design(*design())):
        with pytest.raises(ValueError, match="another design"):
            halves(other, out=tmp_path, trust_runs=True)
    assert snapshot(tmp_path) == stored
    np.testing.assert_array_equal(FolderStore(tmp_path).design.units, design(3).units)


def test_jobs_train_on_whole_groups(tmp_path):
    create_jobs(tmp_path / "plain", gb.Design(*design()))
    create_jobs(tmp_path / "groups", design())
    job = gb.load_jobs(tmp_path / "groups")[3]
    np.testing.assert_array_equal(job.train_indices, design().train_indices[1, 1])
    np.testing.assert_array_equal(job.test_indices, design().test_indices[1, 1])
    job.save(scores=np.zeros(16))
    (tmp_path / "groups" / "runs" / "3.npz").rename(tmp_path / "plain" / "runs" / "3.npz")
    assert not gb.load_jobs(tmp_path / "plain")[3].done
    with pytest.raises(ValueError, match="another design"):
        create_jobs(tmp_path / "plain", design())
