"""The one reader: indexes, the tables of three libraries, groups and `include`."""

import jax
import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier

import genbound_jax as gb
from genbound_jax.design import swept
from genbound_jax.design.swept import read_swept_pool
from genbound_jax.reading.alignment import aligned_runs, read_outputs
from genbound_jax.reading.labels import group_numbers
from genbound_jax.reading.parts import as_jax_data, take
from genbound_jax.reading.pool import read_pool
from genbound_jax.support.arrays import as_array

RNG = np.random.default_rng(0)
PATIENT = np.arange(30).repeat(4)
X, Y = RNG.normal(size=(120, 2)), RNG.integers(2, size=120)
COLUMNS = {"a": X[:, 0], "b": X[:, 1], "patient_id": [f"P{number:03}" for number in PATIENT]}
INDEXES = {
    "numbers": pd.Index(np.arange(120) + 1000),
    "text": pd.Index([f"row{number}" for number in range(120)]),
    "two levels": pd.MultiIndex.from_product([range(12), range(10)]),
}


@pytest.fixture(params=["pandas", "polars", "pyarrow"])
def table_of(request):
    library = pytest.importorskip(request.param)
    return library.table if request.param == "pyarrow" else library.DataFrame


def shuffled(value):
    return value.sample(frac=1, random_state=1)


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_everything_with_an_index_follows_that_of_the_data(index):
    x, y = pd.DataFrame(X, index), pd.Series(Y, index)
    groups, include = pd.Series(PATIENT, index), pd.Series(np.arange(120) == 5, index)
    for data in ((x, shuffled(y)), {"x": x, "y": shuffled(y)}):
        pool = read_pool(data, groups=shuffled(groups), include=shuffled(include))
        assert (pool.labels == Y).all() and (pool.groups == PATIENT).all() and pool.include.tolist() == [5]
    assert (read_pool(x, labels=shuffled(y)).labels == Y).all()
    design = gb.draw_design(0, pool_size=120, n=10, groups=groups, include=shuffled(include))
    assert design.provenance.included == (5,)
    for jit in (False, True):
        assert (np.asarray(read_swept_pool((x, shuffled(y)), design, jit=jit).samples[1]) == Y).all()
    outputs, labels, _ = read_outputs({"scores": shuffled(x)}, y)
    assert outputs["scores"].equals(x) and labels is y


def test_a_default_index_goes_by_position_unless_it_could_name_the_rows():
    x, y = pd.DataFrame(X), pd.Series(Y)
    filtered = y.set_axis(np.arange(120) * 2)
    for data in ((x, filtered), (x.set_axis(filtered.index), y)):
        assert read_pool(data).samples is data
    for data in ((x, shuffled(y)), (shuffled(x), y), (x.set_axis(INDEXES["text"]), filtered)):
        with pytest.raises(ValueError, match=r"not clear which row .* `\.to_numpy\(\)`"):
            read_pool(data)
        assert (read_pool((data[0], data[1].to_numpy())).labels == data[1]).all()


def test_labels_follow_the_columns_of_a_table_of_runs():
    labels = pd.Series(Y, INDEXES["text"])
    by_run = pd.DataFrame([Y, Y], columns=labels.index)
    assert read_outputs(by_run, shuffled(labels))[1].equals(labels)


@pytest.mark.usefixtures("plug_in_only")
def test_members_follow_the_runs_and_samples_of_their_losses():
    members = pd.DataFrame(np.random.default_rng(0).random((6, 120)) < 0.5, list("abcdef"), INDEXES["text"])
    losses = gb.stored_losses(shuffled(shuffled(~members).T).T)
    assert gb.estimate(members=members, losses=losses).gap == 1


def test_a_list_with_a_series_for_each_run_is_aligned():
    labels = pd.Series(np.arange(120), INDEXES["text"])
    runs = [labels.sample(frac=1, random_state=seed) for seed in range(3)]
    assert (np.array(read_outputs(runs, labels)[0]) == labels.to_numpy()).all()
    assert (np.array(read_outputs(runs, Y)[0]) == runs[0].to_numpy()).all()
    halves = [labels[:60], labels[60:]]
    nested = read_outputs([[shuffled(half)] * 2 for half in halves], halves)[0]
    assert (np.array(nested) == np.array(halves)[:, None]).all()
    for members in (runs, pd.DataFrame([shuffled(labels)] * 3)):
        assert (np.array(aligned_runs(members, [labels] * 3)) == labels.to_numpy()).all()


def test_names_of_rows_are_not_taken_for_positions():
    x = shuffled(pd.DataFrame(X))
    with pytest.raises(ValueError, match="isin"):
        read_pool(x, include=x.index[:2])
    assert read_pool(x, include=x.index.isin(x.index[:2])).include.tolist() == [0, 1]


def test_every_library_gets_the_same_guards(table_of):
    table = table_of(COLUMNS)
    with pytest.raises(ValueError, match="'patient_id' looks like an identifier"):
        read_pool((table, Y))
    design = gb.draw_design(0, pool_size=120, n=10)
    assert [note.kind for note in read_swept_pool((table, Y), design, jit=False).notes] == ["hidden_groups"]

    pool = read_pool((table, table_of({"y": Y})["y"]), groups="patient_id")
    assert (pool.groups == PATIENT).all() and (pool.labels == Y).all() and not pool.notes
    rows, _ = take(pool.samples, np.array([7, 3]))
    assert type(rows) is type(table) and (np.asarray(rows) == X[[7, 3]]).all()
    with pytest.raises(ValueError, match=r"'patient', which the data lacks. .*'patient_id'"):
        read_pool((table, Y), groups="patient")

    read = gb.read_table(table_of(COLUMNS | {"y": Y}), "y", groups="patient_id")
    assert (read.values == X).all() and (read.groups == PATIENT).all()


@pytest.mark.usefixtures("plug_in_only")
def test_a_study_takes_groups_by_name(table_of):
    model = KNeighborsClassifier(1)
    options = {"loss": "zero_one", "n": 10, "k1": 1, "k2": 4}
    with joblib.parallel_config(n_jobs=1):
        (named,) = gb.study(0, model, (table_of(COLUMNS), Y), groups="patient_id", **options)
        (plain,) = gb.study(0, model, (X, Y), groups=PATIENT, **options)
    assert (named.per_group, named.test_risk) == (4, plain.test_risk)


def test_a_column_of_lists_is_an_array_or_is_refused(table_of):
    table = table_of(
        {"embedding": X.tolist(), "ragged": [[0.5] * (1 + row % 2) for row in range(120)], "y": Y}
    )
    assert (as_array(table["embedding"], "outputs") == X).all()
    with pytest.raises(ValueError, match="column of lists, which must be equally long"):
        as_array(table["ragged"], "outputs")
    assert not read_pool((table, Y)).notes
    with pytest.raises(ValueError, match=r"'embedding' \(lists; .* a column of its own"):
        gb.read_table(table, "y")
    with pytest.raises(ValueError, match="holds lists"):
        gb.read_table(table, "embedding")


def test_a_polars_enum_declares_an_order():
    polars = pytest.importorskip("polars")
    grades = polars.Series(["low", "high"] * 60, dtype=polars.Enum(["low", "high"]))
    assert read_pool((X, grades)).label_order.tolist() == ["low", "high"]
    with pytest.raises(ValueError, match="collect"):
        read_pool(polars.LazyFrame(COLUMNS))


def test_a_jax_learner_gets_arrays_from_lists_and_tables(table_of):
    x, y = as_jax_data((table_of({"a": X[:, 0], "b": X[:, 1] > 0}), Y.tolist()))
    assert (x == np.c_[X[:, 0], X[:, 1] > 0]).all() and (y == Y).all()
    assert as_jax_data(X.tolist()).shape == X.shape and len(as_jax_data([X, Y])) == 2


@pytest.mark.parametrize(
    "pair", [(7, "7"), (7.0, "7"), (7, "007"), ("P7", "P7 "), ("P 7", "P7"), ("P7", b"P7"), ("a\xa0b", "a b")]
)
def test_two_spellings_of_one_group_are_refused(pair):
    for container in (list, pd.Series):
        with pytest.raises(ValueError, match="differ only in type or in spaces"):
            group_numbers(container([*pair, "other"]), 3)


def test_different_groups_stay_different():
    assert group_numbers(["1 12", "11 2", "1.1", "1.10", "a", "A"], 6).tolist() == [0, 1, 2, 3, 4, 5]


def names(pattern):
    return [pattern.format(who=who, take=row % 4 + 1, row=row) for row, who in enumerate(PATIENT)]


@pytest.mark.parametrize(
    "pattern", ["voice_S{who:02}_{take}", "data/p{who}/scan{take}.png", "{who}-{row}", "S{who:02}T{take}"]
)
def test_groups_inside_row_names_get_a_note(pattern):
    in_index = pd.DataFrame(X, names(pattern))
    for x in (in_index, in_index.reset_index(names="file")):
        (note,) = read_pool((x, Y)).notes
        assert note.is_serious and "30 values in 120 rows" in note and names(pattern)[0] not in note
        assert not read_pool((x, Y), groups=False).notes
        with pytest.warns(UserWarning) as warned:
            assert gb.read_table(x.assign(y=Y), "y").notes[0].kind == "hidden_groups"
        assert any("30 values in 120 rows" in str(each.message) for each in warned)


@pytest.mark.parametrize("pattern", ["image_{row}.png", "row{row}", "{who}.{take}", "{who} said {row}"])
def test_other_row_names_get_none(pattern):
    assert not read_pool((pd.DataFrame(X, names(pattern)), Y)).notes


def test_dates_and_classes_in_row_names_are_no_groups():
    days = pd.date_range("2020-01-01", periods=120, freq="20D").astype(str)
    assert not read_pool((pd.DataFrame(X, days), Y)).notes
    assert not read_pool((pd.DataFrame(X, names("class{who}_{row}")), PATIENT)).notes


def labelled(tmp_path, labels, **options):
    path = tmp_path / "ions.csv"
    path.write_text("Na,element\n" + "".join(f"{row / 7},{label}\n" for row, label in enumerate(labels * 5)))
    return gb.read_table(path, "element", **options)


def test_a_class_that_is_spelt_like_a_missing_value(tmp_path):
    assert labelled(tmp_path, ["Na", "Ca", "Mg"]).classes == ["Ca", "Mg", "Na"]
    with pytest.warns(UserWarning, match="5 of 15 rows have no label .*`keep='element'`"):
        table = labelled(tmp_path, ["NA", "EU", "AS"])
    assert table.classes == ["AS", "EU"] and [note.kind for note in table.notes] == ["left_out"]
    assert labelled(tmp_path, ["NA", "EU", "AS"], keep="element").classes == ["AS", "EU", "NA"]
    with pytest.warns(UserWarning, match="no label"):
        assert labelled(tmp_path, ["0", "1", "Na"]).classes == ["0", "1"]
    with pytest.raises(ValueError, match="differ only in case"):
        labelled(tmp_path, ["Na", "NA", "Mg"])


@pytest.mark.parametrize("container", [tuple, list])
@pytest.mark.parametrize("traces_design", [False, True])
def test_the_pure_sweep_aligns_pandas_objects_once(container, traces_design, monkeypatch):
    index = 3 * np.arange(120) + 7
    x, y = pd.DataFrame(X, index), pd.Series(Y, index)
    design = gb.draw_design(0, pool_size=120, n=10, k1=1, k2=2)

    def labels_seen(design):
        data = container((x, shuffled(y)))
        return gb.functional.sweep(0, fit, lambda _, samples: samples[1], data, design)

    def fit(key, train):
        assert type(train) is container

    calls, aligned = [], swept.aligned
    monkeypatch.setattr(swept, "aligned", lambda *given: calls.append(given) or aligned(*given))
    seen = (jax.jit(labels_seen) if traces_design else labels_seen)(design)
    np.testing.assert_array_equal(seen[:, 0], Y[design.indices])
    assert len(calls) == 1
