"""Whatever scikit-learn's cross-validation takes, and outputs that need care."""

import warnings

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier, StackingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier, SGDClassifier
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import all_estimators

import genbound_jax as gb
from genbound_jax.reading.labels import labels_in
from genbound_jax.storage.folder_store import FolderStore
from genbound_jax.support.arrays import is_broken
from genbound_jax.training.estimator_methods import MethodChoices
from genbound_jax.training.estimators import functions_of

pytestmark = pytest.mark.usefixtures("plug_in_only")
Y = np.arange(80) % 2
X = np.abs(np.random.default_rng(0).normal(size=(80, 3)) + Y[:, None])
SIZES = {"n": 30, "k1": 1, "k2": 2}
DESIGN = gb.draw_design(0, pool_size=80, **SIZES)
ROWS = DESIGN.indices[0].ravel()


@pytest.fixture(autouse=True)
def one_worker():
    with joblib.parallel_config(n_jobs=1):
        yield


def looped(fit, predict, data=(X, Y), **options):
    """The outputs by run, and then by sample."""
    outputs = gb.sweep(0, fit, predict, data, DESIGN, jit=False, **options)
    return outputs.reshape(2, 60, *outputs.shape[4:])


def plain_loop(estimator, method, x=X, y=Y):
    fitted = [clone(estimator).fit(x[train], y[train]) for train in DESIGN.train_indices[0]]
    return np.array([getattr(each, method)(x[ROWS]) for each in fitted])


def held_out(losses):
    return losses[(DESIGN.masks[0, :, :, None] != np.arange(2)).reshape(2, 60)].mean()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classifier", "regressor"])
def test_every_estimator_with_defaults_equals_a_plain_loop(kind, tmp_path):
    y, models, expected = Y if kind == "classifier" else X.sum(1) + Y, {}, {}
    with warnings.catch_warnings(action="ignore"):
        for name, make in all_estimators(kind):
            try:
                model = make()
                model.set_params(**{key: 0 for key in model.get_params() if key == "random_state"})
                expected[name] = plain_loop(model, "predict", y=y)
            except (TypeError, ValueError):  # It needs arguments, or another kind of data.
                continue
            if np.isfinite(expected[name]).all():  # One that finds no neighbour cannot be scored.
                models[name] = model
        options = {"loss": "zero_one"}
        if kind == "regressor":
            options = {"loss": "squared_error", "loss_range": (0, 4), "clip": True}
        reports = gb.study(0, models, (X, y), out=tmp_path, **SIZES, **options)
    assert len(reports) >= 30
    for report in reports:
        errors = np.minimum((expected[report.name].reshape(2, 60) - y[ROWS]) ** 2, 4)
        assert report.test_risk == pytest.approx(held_out(errors), abs=1e-5), report.name


@pytest.mark.parametrize(
    ("estimator", "method"),
    [
        (StackingClassifier([("bayes", GaussianNB())], cv=2), "decision_function"),
        (FrozenEstimator(SVC().fit(X, Y)), "decision_function"),
        (Pipeline([("a", FrozenEstimator(PCA(2).fit(X))), ("b", GaussianNB())]), "predict_proba"),
        (GridSearchCV(Pipeline([("last", SVC())]), {"last": [GaussianNB()]}, cv=2), "predict_proba"),
        (GridSearchCV(Pipeline([("last", SVC())]), {"last": [GaussianNB(), SVC()]}, cv=2), "predict"),
    ],
)
def test_composed_estimators_give_their_best_scores(estimator, method):
    _, predict = functions_of(
        estimator, None, (X, Y), MethodChoices((("decision_function", "predict_proba", "predict"),))
    )
    assert predict.needed == (method,)
    np.testing.assert_allclose(looped(estimator, method), plain_loop(estimator, method))


def test_a_precomputed_kernel_equals_the_kernel():
    expected = plain_loop(SVC(kernel="linear"), "decision_function")
    for kernel in (X @ X.T, pd.DataFrame(X @ X.T)):
        found = looped(SVC(kernel="precomputed"), "decision_function", (kernel, Y))
        np.testing.assert_allclose(found, expected, atol=1e-5)
    with pytest.raises(ValueError, match="square"):
        looped(KNeighborsClassifier(metric="precomputed"), None)


def test_splitters_and_the_estimators_in_a_grid_get_seeds():
    grid = {"last": [ExtraTreesClassifier(1)]}
    search = GridSearchCV(Pipeline([("last", SVC())]), grid, cv=KFold(2, shuffle=True))

    def seeds(fitted):
        return np.array([fitted.cv.random_state, fitted.best_estimator_[-1].random_state])

    _, found = gb.sweep(0, search, None, (X, Y), DESIGN, jit=False, summarize=seeds)
    assert len(np.unique(found)) == 4 and search.cv.random_state is grid["last"][0].random_state is None


@pytest.mark.parametrize("method", ["predict_proba", "predict_log_proba", "decision_function"])
@pytest.mark.parametrize("column", [np.array, lambda labels: pd.DataFrame({"y": labels})])
@pytest.mark.filterwarnings("ignore:A column-vector")
def test_the_best_column_is_the_predicted_class_though_a_half_lacks_one(method, column):
    y = 2 * Y
    y[ROWS[0]] = 1
    scores = looped(LogisticRegression(), method, (X, column(y)))
    np.testing.assert_array_equal(scores.argmax(-1), plain_loop(LogisticRegression(), "predict", y=y))


def test_several_outputs_have_their_classes_on_a_last_axis():
    y = np.c_[Y, np.arange(80) % 3]
    chances = looped(KNeighborsClassifier(1), "predict_proba", (X, y))
    np.testing.assert_array_equal(chances, np.eye(3)[plain_loop(KNeighborsClassifier(1), "predict", y=y)])


def test_a_half_that_an_estimator_cannot_fit_is_explained():
    with pytest.raises(ValueError, match=r"no sample of the classes \[1\].*Raise n"):
        looped(LogisticRegression(), None, (X, 1 * (np.arange(80) == ROWS[0])))


def test_columns_for_pairs_of_classes_are_no_class_scores():
    pairs, y = Pipeline([("svc", SVC(decision_function_shape="ovo"))]), np.arange(80) % 3
    with pytest.raises(ValueError, match="each pair of classes"):
        looped(pairs, "decision_function", (X, y))
    assert functions_of(pairs, None, (X, y), MethodChoices((("predict",),), keep_all=True))[1].spare == ()
    assert looped(pairs, "decision_function").shape == (2, 60)


def test_a_loss_of_ones_own_needs_a_method_unless_there_is_only_one():
    assert functions_of(Ridge(), None, (X, Y), MethodChoices(((),)))[1].needed == ("predict",)
    with pytest.raises(ValueError, match="predict, decision_function"):
        functions_of(RidgeClassifier(), None, (X, Y), MethodChoices(((),)))


def test_a_further_loss_reuses_the_kept_methods_or_names_the_missing_one(tmp_path):
    def call(loss, out=tmp_path, **options):
        return gb.study(0, LinearDiscriminantAnalysis(), (X, Y), loss=loss, out=out, **SIZES, **options)[0]

    call("zero_one")
    stored = list(tmp_path.glob("*/runs/*"))
    with warnings.catch_warnings(action="ignore"):
        assert call("auc").test_risk < 0.5
        assert call("pair", distance="dot").test_risk == call("pair", None, distance="dot").test_risk
    assert list(tmp_path.glob("*/runs/*")) == stored
    with pytest.raises(ValueError, match="need the estimator's predict_log_proba"):
        call("zero_one", output="predict_log_proba")


@pytest.mark.parametrize("chunk_size", [1, 2])
def test_embeddings_of_a_learned_width_are_padded(chunk_size, tmp_path):
    x = np.c_[X, 100 * (np.arange(80) == ROWS[0])]
    expected = [PCA(0.9).fit(x[train]).transform(x[ROWS]) for train in DESIGN.train_indices[0]]
    assert sorted(each.shape[1] for each in expected) == [1, 3]
    for out in (None, tmp_path, tmp_path):
        for found, own in zip(
            looped(PCA(0.9), None, x, out=out, chunk_size=chunk_size), expected, strict=True
        ):
            np.testing.assert_allclose(found, np.pad(own, [(0, 0), (0, 3 - own.shape[1])]))
    assert FolderStore(tmp_path).method == "transform"


def test_data_without_a_shape_is_refused_with_the_remedy():
    class Dataset:
        def __len__(self):
            return 80

        def __getitem__(self, index):
            return X[index], Y[index]

    with pytest.raises(ValueError, match=r"holds a Dataset.*list\(dataset\)"):
        gb.study(0, GaussianNB(), Dataset(), loss="zero_one", **SIZES)
    with pytest.raises(ValueError, match="in a list or array"):
        looped(GaussianNB(), None, (tuple(map(str, Y)), tuple(Y)))


def test_pandas_outputs_are_matched_by_their_index():
    def call(predict, index=None):
        return looped(lambda seed, train: None, lambda state, x: predict(x), pd.Series(X[:, 0], index))

    for predict in (pd.Series.sort_values, pd.Series.sort_index, lambda x: x.reset_index(drop=True)):
        for index in (None, [f"id{row}" for row in range(80)]):
            np.testing.assert_array_equal(call(predict, index)[0], X[ROWS, 0])
    with pytest.raises(ValueError, match="which row belongs"):
        call(pd.Series.sort_values, index=Y)
    with pytest.raises(ValueError, match="which row belongs"):
        call(lambda x: x.reset_index(drop=True).sort_values())


def test_labels_may_be_vectors():
    assert labels_in((X, X > 1)).shape == (80, 3) and labels_in({"y": Y[:, None]}).shape == (80, 1)
    assert labels_in((X, X[:, :, None])) is None


class Model:
    def __init__(self, weights):
        self.layers = [{"weights": weights}]


@pytest.mark.parametrize("state", [np.nan, np.array([0, np.nan]), Model(np.full(2, np.nan))])
@pytest.mark.parametrize("dtype", [bool, int, float])
def test_labels_from_nan_weights_are_marked(state, dtype):
    with pytest.warns(RuntimeWarning, match="2 of 2 runs diverged"):
        assert is_broken(looped(lambda seed, train: state, lambda state, data: data[1].astype(dtype))).all()


@pytest.mark.filterwarnings("error:.*diverged")
def test_missing_cells_a_nan_in_a_log_and_minus_infinity_are_no_divergence():
    holed = np.where(np.arange(80)[:, None] % 4 == np.arange(3), np.nan, X)
    for fit, data in (
        (lambda seed, train: train[0].T, (holed, Y)),
        (lambda seed, train: train[0].to_numpy().T, (pd.DataFrame(holed), Y)),
        (lambda seed, train: (DecisionTreeClassifier().fit(*train), {"losses": [np.nan]}), (X, Y)),
    ):
        assert (looped(fit, lambda state, samples: samples[1], data) == Y[ROWS]).all()
    assert (looped(lambda seed, train: -np.inf, lambda score, data: data[1] + score) == -np.inf).all()


def test_a_grid_may_be_an_array():
    y = np.arange(len(X)) % 3
    shapes = GridSearchCV(SVC(), {"decision_function_shape": np.array(["ovo"])})
    with pytest.raises(ValueError, match="each pair of classes"):
        functions_of(shapes, "decision_function", (X, y), None)
    losses = GridSearchCV(SGDClassifier(), {"loss": np.array(["log_loss"]), "alpha": np.logspace(-3, 0, 4)})
    assert functions_of(losses, "predict_proba", (X, y), None)[1].method == "predict_proba"


class WatchedFolds(GroupKFold):
    """The first column of x is the true group, which the groups that it is given must match."""

    def split(self, x, y=None, groups=None):
        if groups is not None:
            assert len(set(zip(x[:, 0], groups, strict=True))) == len(set(groups)) == len(set(x[:, 0]))
        return super().split(x, y, groups)


@pytest.mark.parametrize(("in_a_pipeline", "n"), [(False, 8), (True, 16)])
def test_a_search_gets_the_groups_of_its_training_half(in_a_pipeline, n):
    groups = np.random.default_rng(0).permutation(60) // 3
    data = np.c_[groups, np.arange(60)], np.arange(60) % 2
    search = GridSearchCV(KNeighborsClassifier(), {"n_neighbors": [1, 3]}, cv=WatchedFolds(2))
    learner = make_pipeline("passthrough", search) if in_a_pipeline else search
    options = SIZES | {"loss": "zero_one", "n": n}
    assert gb.study(0, learner, data, groups=groups, **options)[0].per_group == 3
    with pytest.raises(ValueError, match="splits by groups, but the design has none"):
        gb.study(0, learner, data, **options)
