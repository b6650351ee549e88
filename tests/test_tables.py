"""Tables as people really have them, and an encoding that held-out rows cannot reach."""

import csv
import decimal
import io
import shutil
import uuid
import warnings

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io.arff
from helpers import ROOT, SAMPLES
from hypothesis import given, settings
from hypothesis import strategies as st

import genbound_jax as gb
from genbound_jax.data.encoding import SLOTS
from genbound_jax.tasks.defaults import load_task
from genbound_jax.tasks.flags import RunFlags

TABLES = SAMPLES / "tables"
CLEAN = "a,b,kind\n1.5,-2,café\n0.25,1000,x\n"
SEMICOLONS = "a;b;kind\n1,5;-2;café\n0,25;1000;x\n"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="file.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def read(source, label="kind", **options):
    """The table, and all of its notes as one text."""
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        table = gb.read_table(source, label, **options)
    return table, " ".join(str(note.message) for note in notes)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        SEMICOLONS,
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", "\n\n", ",,\n,,,,\n")),
        *(CLEAN.replace(",", delimiter) for delimiter in ("\t", "|", "   ")),
        CLEAN + "\x1a",
        "\n" * 100 + CLEAN.replace("café", "café\0"),
        CLEAN.replace(",", " , ").replace("kind", "Kind").replace("é", "e\u0301").replace("-", "\u2212"),
        "sep=;\nResults by kind;;\nkind;;\n\n" + SEMICOLONS.replace("1000", "1.000"),
        'a,b,kind\n"1,5",-2,café\na,b,kind\n"0,25","1 000",x',
        ',a,b,kind\n0,1.5,-2e0,café\n1,.25,"1,000",x\n',
        'a,b,kind\n150%,-$2,café\n25%,"$1,000.00",x\n',
    ],
)
def test_spellings_give_the_clean_result(saved, content):
    table, _ = read(saved(content))
    assert table.values.tolist() == [[1.5, -2], [0.25, 1000]] and table.classes == ["café", "x"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header"),
        ("a,b\n1,2\n", "Check `label`"),
        ("a,kind\n", "no rows"),
        ("a,kind\n1,\n", "No row .* has a label"),
        ("a,kind,kind\n1,2,3\n", "2 columns named"),
        ("a;kind\n1,234;x\n2;y\n", "`decimal="),
        ("a;kind\n1.234;x\n2;y\n", "`decimal="),
        ("a;b;kind\n1,5;2.5;x\n2,5;3;y\n", "'2.5' has a decimal point, but"),
        (CLEAN + "1,5,2,x\n", "line 4"),
        (CLEAN + "1,x\n", "line 4"),
        (CLEAN + "\n<0.1,2,x\n", "line 5, column 'a'"),
        (CLEAN + "1e999,2,x\n", "too large"),
        (CLEAN + "1,2,Café\n", "only in case"),
        (CLEAN + "1,2,café.\n", "by a full stop"),
        (CLEAN + "1.75,998,Total\n", "totals"),
        ("name,a,kind\nb,1,x\nTotal,1,\n", "totals"),
        (CLEAN + '1,2,"x\n3,4,x\n', "quote"),
        ("kind,x,1.5\nx,kind,2.5\nkind,x,3.5\n", "no header"),
    ],
)
def test_faults_are_named(saved, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(saved(content))


def test_one_error_lists_every_faulty_column(saved):
    with pytest.raises(ValueError, match=r"(?s)line 3, column 'a': '2\.5 cm'.*line 4, column 'c': 'inf'"):
        read(saved("a,b,c,kind\n1.5,1,1,x\n2.5 cm,2,2,y\n3.5,3,inf,x\n"))


def test_a_cell_far_down_is_read_like_those_at_the_top(saved):
    rows = "a;kind\n" + "2;x\n" * 5000
    assert read(saved(rows + "1,5;y\n"))[0].values[-1] == 1.5
    with pytest.raises(ValueError, match=r"line 5002, .*`decimal="):
        read(saved(rows + "1.000;y\n"))


def test_options(saved):
    path = saved("имя;a;y\nя;1,234;1\nты;2;1,0\n".encode("cp1251"))
    table, _ = read(path, "y", ignore=["имя"], decimal="comma", encoding="cp1251")
    assert table.values.tolist() == [[1.234], [2]] and table.classes == ["1"]


@settings(max_examples=25)
@given(
    st.lists(st.floats(-1e300, 1e300), min_size=2, max_size=8), st.sampled_from([",.", ";,", "\t.", "\t,"])
)
def test_numbers_are_read_to_the_last_bit(tmp_path_factory, numbers, style):
    """A run folder knows its data by a digest of these bits."""
    delimiter, mark = style
    rows = [["a", "kind"], *([repr(number).replace(".", mark), "x"] for number in [0.5, *numbers])]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    path = tmp_path_factory.mktemp("bits") / "table.csv"
    path.write_text(text.getvalue())
    assert read(path, keep=["a"])[0].values[1:, 0].tolist() == numbers


def test_a_row_counter_is_left_out_unless_kept():
    table, notes = read(TABLES / "row_number.csv", "shelf")
    assert table.values.shape == (40, 1) and "'rownames' (a row counter)" in notes
    assert read(TABLES / "row_number.csv", "shelf", keep=["rownames"])[0].columns == ("rownames", "size")


def test_a_file_with_no_header(saved):
    table, notes = read(TABLES / "no_header.csv", 3)
    assert (table.values.shape, len(table.classes)) == ((30, 2), 4) and "no header" in notes
    assert read(TABLES / "no_header.csv", -1)[0].classes == table.classes
    assert read(saved("p x s\ne x y\np b  y\n", "words.data"), 1)[0].labels.tolist() == [1, 0, 1]
    with pytest.raises(ValueError, match="give the column's position"):
        read(TABLES / "no_header.csv", "class")


@pytest.mark.parametrize(
    ("header", "label"), [("0,1,2", "2"), ("400,402,kind", "kind"), ("a,b,spam", "spam"), ("a,b,kind", "3")]
)
def test_odd_headers_are_headers(saved, header, label):
    table, notes = read(saved(f"{header}\n1.5,2,spam\n2.5,3,ham\n"), label)
    assert table.values.tolist() == [[1.5, 2], [2.5, 3]] and not notes


def test_decimal_commas_beside_text():
    table, _ = read(TABLES / "decimal_comma_with_text.csv")
    assert len(table.values) == 20 and table.values[0, :2].tolist() == [31.3, 4.4]


def test_a_mixed_table_is_the_same_in_every_format(tmp_path):
    clean, notes = read(TABLES / "mixed.csv")
    assert clean.columns == ("site", "depth", "width", "wet") and np.isnan(clean.values).sum() == 3
    assert "'tag' (an identifier), 'seen' (dates or times)" in notes
    frame = pd.read_csv(TABLES / "mixed.csv", parse_dates=["seen"])
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_excel(tmp_path / "t.xlsx", startrow=2, startcol=1)
    frame.to_csv(tmp_path / "t.tsv", sep="\t", decimal=",", date_format="%d.%m.%Y", encoding="utf-16")
    typed = frame.convert_dtypes().astype({"site": "category"})
    for source in (frame, typed, *tmp_path.iterdir()):
        table, _ = read(source)
        assert table.columns == clean.columns and table.labels.tolist() == clean.labels.tolist()
        np.testing.assert_array_equal(table.features, clean.features)
    days = read(TABLES / "mixed.csv", keep=["seen", "tag"])[0].values[:2, -1] / 86400
    assert np.diff(days) == 1


def test_rows_with_no_label_are_counted(saved):
    table, notes = read(saved(CLEAN + "1,2,\n3,4,NA\n5,6,x\n"))
    assert table.rows.tolist() == [0, 1, 4] and "2 of 5 rows have no label (written as '', 'NA')" in notes


def test_notes_on_regression_targets_and_repeated_rows():
    frame = pd.DataFrame({"a": np.arange(40) / 3, "price": np.arange(40) % 10 / 4, "kind": np.arange(40) % 2})
    assert "regression target" in read(frame, "price")[1] and not read(frame)[1]
    assert "5 of 45 samples repeat" in read(pd.concat([frame, frame[:5]]))[1]


def test_identifiers_free_text_and_true_features():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "PassengerId": rng.permutation(10**6)[:40],
            "shuffled": rng.permutation(40),
            "review": [f"it was quite good {i}" for i in range(40)],
            "nothing": np.nan,
            "income": np.sort(rng.permutation(10**6)[:40]),
            "acid": rng.permutation(100)[:40],
            "doors": ["2", "3", "4", "5more"] * 10,
            "kind": [0, 1] * 20,
        }
    )
    table, notes = read(frame)
    assert (table.columns, table.are_categories) == (("income", "acid", "doors"), (False, False, True))
    assert all(f"{name!r} (" in notes for name in frame.columns[:4])


def test_spellings_of_a_word_are_one_category():
    frame = pd.DataFrame(
        {"site": ["south", "South.", "north"], "gene": ["Aa", "aa", "Aa"], "kind": [0, 1, 0]}
    )
    assert read(frame)[0].values.T.tolist() == [[0, 0, 1], [0, 1, 0]]


@settings(max_examples=60)
@given(
    st.text("€£°µ²éüßñ≤\u2013✓αβда是否Łź👍abc", min_size=1, max_size=6),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_valid_utf8_is_read_as_utf8(tmp_path_factory, word, encoding):
    path = tmp_path_factory.mktemp("utf8") / "table.csv"
    path.write_text(f"size {word},kind\n€5,0\n€7.5,1\n", encoding)
    table, _ = read(path)
    assert table.columns == (f"size {word}",) and table.values.tolist() == [[5], [7.5]]


def test_the_encoding_is_told_from_the_whole_file(saved):
    rows = "a,kind\n" + "1.5,plain\n" * 30_000 + "1.5,café\n"
    for encoding in ("utf-8", "cp1252"):
        assert read(saved(rows.encode(encoding)))[0].classes == ["café", "plain"]
    for content, encoding in ((b"a,kind\n1,\x81\x8d\n", None), (CLEAN, "ascii"), (CLEAN, "no such codec")):
        with pytest.raises(ValueError, match="name its `encoding`"):
            read(saved(content), encoding=encoding)


@pytest.mark.parametrize("mark", [None, "point", "comma"])
def test_typed_numbers_are_never_parsed_again(tmp_path, mark):
    numbers = [1.234, 12.345, 100.001]
    exact = [decimal.Decimal(str(number)) for number in numbers]
    frame = pd.DataFrame(
        {
            "objects": pd.Series(numbers, dtype=object),
            "decimals": exact,
            "arrow": pd.Series(exact, dtype=pd.ArrowDtype(pa.decimal128(6, 3))),
            "kind": ["x", "y", "x"],
        }
    )
    frame.to_parquet(tmp_path / "t.parquet")
    frame.assign(decimals=numbers, arrow=numbers).to_excel(tmp_path / "t.xlsx", index=False)
    for source in (frame, *tmp_path.iterdir()):
        assert read(source, decimal=mark)[0].values.T.tolist() == [numbers] * 3


def test_only_the_text_among_typed_numbers_is_parsed(tmp_path):
    frame = pd.DataFrame({"a": [1.234, "1.234", "2,5", "?", 7], "kind": list("xyxyx")})
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    for source in (frame, tmp_path / "t.xlsx"):
        np.testing.assert_array_equal(read(source)[0].values[:, 0], [1.234, 1234, 2.5, np.nan, 7])


def plain_frame(rows=120, **columns):
    rng = np.random.default_rng(0)
    return pd.DataFrame({"depth": rng.normal(size=rows), **columns, "kind": rng.choice(["x", "y"], rows)})


def test_a_stored_index_is_no_feature(tmp_path):
    table, notes = read(TABLES / "index_column.csv")
    assert table.columns == ("width",) and "'__index_level_0__' (a stored index)" in notes
    assert len(read(TABLES / "index_column.csv", keep=["__index_level_0__"])[0].columns) == 2

    shuffled = pd.concat([plain_frame(), plain_frame().assign(depth=1.5)]).sample(60, random_state=0)
    shuffled.to_parquet(tmp_path / "t.parquet")
    shuffled.to_csv(tmp_path / "t.csv")
    for _ in range(2):
        pd.read_csv(tmp_path / "t.csv").sample(frac=0.8, random_state=0).to_csv(tmp_path / "t.csv")
    without_metadata = pa.Table.from_pandas(shuffled).to_pandas(ignore_metadata=True)
    for source in (*tmp_path.iterdir(), without_metadata, shuffled.reset_index().reset_index()):
        assert read(source)[0].columns == ("depth",)


def test_a_copy_of_the_label_is_named_and_left_out():
    table, notes = read(TABLES / "label_twice.csv", "result")
    assert table.columns == ("age",) and "'passed' (a copy of the label)" in notes
    assert read(TABLES / "label_twice.csv", "result", keep=["passed"])[0].columns == ("age", "passed")

    frame = plain_frame().assign(kind=np.arange(120) % 3)
    frame["code"] = frame.kind * 2.5
    frame["word"] = frame.kind.map({0: "ash", 1: "elm", 2: "oak"}).mask(frame.index % 7 == 0)
    frame["nearly"] = frame.kind.mask(frame.index == 50, 0)
    frame["finer"] = np.arange(120) % 6
    frame["rare"] = frame.kind.where(frame.index < 4)
    assert read(frame)[0].columns == ("depth", "nearly", "finer", "rare")


@pytest.mark.parametrize(
    ("headings", "row", "lines"),
    [
        (["depth,soil,thrives"], "{0}.5,{1},{2}", "line 2"),
        (["float,int,bool"], "{1},{2},{2}", "line 2"),
        (["cm,-,name"], "{0}.5,{1},c{2}", "line 2"),
        (["colour,shape,edible"], "c{1},s{2},e{2}", "line 2"),
        (["c,d,d", ",,class"], "{0}.5,{1},c{2}", "line 2 and line 3"),
        (["m,kg,", "real,real,text"], "{0}.5,{1},c{2}", "line 2 and line 3"),
    ],
)
def test_a_second_header_or_a_row_of_types_is_named(saved, tmp_path, headings, row, lines):
    samples = [row.format(index, index % 3, index % 2) for index in range(30)]
    path = saved("\n".join(["a,b,kind", *headings, *samples]))
    for options in ({}, {"ignore": ["a"]}):
        with pytest.raises(ValueError, match=f", {lines}: this looks like a second header"):
            read(path, **options)
    pd.read_csv(path).to_excel(tmp_path / "t.xlsx", index=False)
    for source in (pd.read_csv(path), tmp_path / "t.xlsx"):
        with pytest.raises(ValueError, match="second header"):
            read(source)


def test_what_is_no_second_header(saved):
    rows = "".join(f"{index}.5,s{index % 3},c{index % 2}\n" for index in range(30))
    assert read(saved("a,b,kind\n1.5,rare,lone\n" + rows))[0].classes == ["c0", "c1", "lone"]
    assert "1 of 31 rows have no label" in read(saved("a,b,kind\ncm,word,\n" + rows))[1]
    assert read(saved("V1,V2,T\na,b,kind\n" + rows))[0].columns == ("a", "b")
    with pytest.raises(ValueError, match="line 2 and line 3: this looks like"):
        read(TABLES / "type_rows.tab")


def test_arff_is_refused_with_a_remedy_that_works(saved):
    commented = (
        b"\xef\xbb\xbf" + b"% About, the data\r\n\r\n" * 500 + (TABLES / "small.arff").read_bytes().upper()
    )
    for source, label in ((TABLES / "small.arff", "kind"), (saved(commented, "trees.csv"), -1)):
        with pytest.raises(ValueError, match=r"is an ARFF file.*loadarff"):
            read(source, label)
    table, _ = read(pd.DataFrame(scipy.io.arff.loadarff(TABLES / "small.arff")[0]))
    assert (table.columns, table.classes) == (("width", "height"), ["ash", "elm"])


SOURCES = np.random.default_rng(1).permutation(120) % 30


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_id", SOURCES),
        ("patient_id", pd.Categorical(SOURCES)),
        ("PatientID", SOURCES % 5),
        ("patient_nbr", 10**8 + np.arange(120) % 100),
        ("subject#", SOURCES * 1.0),
        ("Subject", SOURCES % 8),
        ("userid", SOURCES),
        ("ID", SOURCES),
        ("id_wafer", SOURCES),
        ("hospital_id", [f"h{source}" for source in SOURCES]),
        ("speaker", np.array(["ada", "bo", "cy", "di", "ed", "flo"])[SOURCES % 6]),
        ("who", [f"P-{source:03}" for source in SOURCES]),
        ("key", [str(uuid.uuid5(uuid.NAMESPACE_OID, str(source))) for source in SOURCES]),
    ],
)
def test_a_repeated_identifier_is_asked_about(tmp_path, name, values):
    frame = plain_frame(**{name: values})
    frame.to_csv(tmp_path / "t.csv", index=False)
    for source in (frame, tmp_path / "t.csv"):
        with pytest.raises(ValueError, match=f"(?s)`groups='{name}'`.*`keep='{name}'`.*`ignore='{name}'`"):
            read(source)
        grouped, kept, ignored = (read(source, **{role: name})[0] for role in ("groups", "keep", "ignore"))
        assert grouped.columns == ignored.columns == ("depth",) and kept.columns == ("depth", name)
        assert grouped.groups.tolist() == pd.factorize(frame[name])[0].tolist()
        assert kept.groups is None


def test_categories_and_counts_are_not_taken_for_identifiers():
    counts = [
        "visits",
        "patient_age",
        "num_patients",
        "uv_index",
        "lactic_acid",
        "paid",
        "year",
        "user_rating",
    ]
    columns = dict.fromkeys(counts, SOURCES) | {
        "colour_id": SOURCES % 5,
        "patient": SOURCES % 2 == 0,
        "speaker": SOURCES / 7,
        "subject": np.array(["art", "law", "maths", "music", "physics"])[SOURCES % 5],
        "town": [f"town_{source}" for source in SOURCES],
        "band": [f"{5 * source}-{5 * source + 4}" for source in SOURCES],
        "diagnosis": [f"{'EIJ'[source % 3]}{100 + source}" for source in SOURCES],
    }
    table, notes = read(plain_frame(**columns))
    assert table.columns == ("depth", *columns) and not notes


def test_an_identifier_that_seldom_repeats_is_left_out_with_a_note():
    table, notes = read(plain_frame(patient_id=np.arange(120) % 118))
    assert table.columns == ("depth",) and "118 values in 120 rows" in notes and "`groups`" in notes


def test_groups_in_the_index_of_a_dataframe(tmp_path):
    frame = plain_frame(patient=SOURCES, visit=np.arange(120) % 4).set_index(["patient", "visit"])
    frame.to_parquet(tmp_path / "t.parquet")
    for source in (frame, tmp_path / "t.parquet"):
        with pytest.raises(ValueError, match="`groups='patient'`"):
            read(source)
        table, _ = read(source, -1, groups="patient")
        assert table.columns == ("depth",) and table.groups.tolist() == pd.factorize(SOURCES)[0].tolist()


def test_groups_are_read_as_written_and_follow_the_rows_that_are_kept(saved):
    big = 2**53
    path = saved(f"g,a,kind\n01,1.5,x\n,2.5,\n1,3.5,y\n{big},4.5,x\n{big + 1},5.5,y\n1.0,6.5,x\n")
    table, _ = read(path, groups=1)
    assert table.groups.tolist() == [0, 1, 2, 3, 1] and "4 groups" in repr(table)
    assert read(path, groups="kind", ignore="g")[0].groups.tolist() == table.labels.tolist()


@pytest.mark.parametrize(
    ("groups", "options", "cause"),
    [
        (["p", "", "q"], {}, "line 3: the column 'g' names no group"),
        (["p", "p", "p"], {}, "no group could be held out"),
        (["p1", "q1", "P1"], {}, "only in case"),
        (["p", "q", "p"], {"keep": "g"}, "both `groups` and `keep`"),
        (["p", "q", "p"], {"groups": "h"}, "0 columns named 'h'"),
        (["p", "q", "p"], {"groups": np.arange(3)}, "name of one column"),
    ],
)
def test_bad_groups(saved, groups, options, cause):
    path = saved("g,a,kind\n" + "".join(f"{group},1.5,x\n" for group in groups))
    with pytest.raises(ValueError, match=cause):
        read(path, **{"groups": "g"} | options)


def test_copies_within_one_group_get_no_note():
    frame = plain_frame(patient_id=SOURCES)
    assert not read(pd.concat([frame, frame[:5]]), groups="patient_id")[1]
    assert (
        "5 of 125 samples"
        in read(pd.concat([frame, frame[:5].assign(patient_id=99)]), groups="patient_id")[1]
    )


def test_the_table_task_has_the_groups_of_its_pool(genbound, tmp_path):
    frame = plain_frame(patient_id=SOURCES)
    frame.loc[SOURCES[0] == SOURCES, "kind"] = "z"
    frame.loc[1, "kind"] = None
    frame.to_csv(path := tmp_path / "t.csv", index=False)
    said = genbound(
        "run", "table", "--data", path, "--label", "kind", "--out", tmp_path / "run", status=2
    ).err
    assert all(f"--{flag} patient_id" in said for flag in ("groups", "keep", "ignore"))
    assert not (tmp_path / "run").exists()

    def task(**flags):
        with pytest.warns(UserWarning, match="no label"):
            return load_task("table", RunFlags(data=str(path), label="kind", classes=("x", "y"), **flags))

    grouped, plain = task(groups="patient_id"), task(ignore=("patient_id",))
    pairs = set(zip(grouped.groups, SOURCES[grouped.positions], strict=True))
    assert len(pairs) == 29 and set(grouped.groups) == set(range(29)) and grouped.sizes() == (14,)
    assert plain.groups is None and plain.digest != grouped.digest
    np.savez(tmp_path / "t.npz", features=np.eye(4), label=[0, 0, 1, 1])
    with pytest.raises(ValueError, match="names a column of a table"):
        load_task("table", RunFlags(data=str(tmp_path / "t.npz"), groups="patient_id"))


def training_inputs(frame, half):
    table, _ = read(frame)
    return np.asarray(jax.jit(lambda train: table.fit_encoder(train)(train))(table.features[half]))


def test_the_encoding_equals_a_plain_one():
    frame, half = pd.read_csv(TABLES / "mixed.csv"), np.arange(1, 40, 2)
    train = frame.iloc[half]
    numbers = train[["depth", "width", "wet"]].astype(float)
    inputs = training_inputs(frame, half)
    np.testing.assert_allclose(
        inputs[:, :3], ((numbers - numbers.mean()) / numbers.std(ddof=0)).fillna(0), atol=1e-5
    )
    by_count = train.site.value_counts(sort=False).sort_values(ascending=False, kind="stable").index
    assert inputs[:, 3:].shape == (20, SLOTS)
    assert inputs[:, 3:].nonzero()[1].tolist() == [by_count.get_loc(site) for site in train.site]


@pytest.mark.parametrize("row", [0, 2, 38])
def test_a_held_out_row_cannot_change_the_training_features(row):
    frame, half = pd.read_csv(TABLES / "mixed.csv"), np.arange(1, 40, 2)
    before = training_inputs(frame, half)
    frame.loc[row, ["site", "depth", "width"]] = "a new site", 1e30, np.nan
    # Numbers are measured from the table's first row before they become float32, which moves their last bit.
    np.testing.assert_allclose(training_inputs(frame, half), before, rtol=0, atol=1e-6 if row == 0 else 0)


@pytest.mark.parametrize(("unit", "offset"), [(1e22, 0), (1e-24, 0), (1e200, 0), (1, 1.7e12)])
def test_a_feature_in_any_unit_is_the_same(unit, offset):
    frame, half = (
        pd.DataFrame({"a": np.random.default_rng(0).normal(size=20), "kind": [0, 1] * 10}),
        np.arange(10),
    )
    moved = frame.assign(a=frame.a * unit + offset)
    np.testing.assert_allclose(training_inputs(moved, half), training_inputs(frame, half), atol=1e-3)


@pytest.mark.slow
def test_the_command_on_a_mixed_table(genbound, tmp_path):
    frame = pd.read_csv(TABLES / "mixed.csv").assign(depth=lambda frame: frame.depth * 1e22)
    frame.loc[0, "kind"] = None
    frame.to_csv(tmp_path / "t.csv", index=False)
    sizes = ("--n", 19, "--m", 1, "--k1", 1, "--k2", 8, "--show-samples", "--out", tmp_path / "run")
    said = genbound("run", "table", "--data", tmp_path / "t.csv", "--label", "kind", *sizes).err
    assert "Numbers: depth, width, wet. Categories: site." in said and "name it in --keep" in said
    (report,) = gb.load_reports(tmp_path / "run")
    assert report.test_risk < 0.2
    # Samples are named by their rows in the file, of which the first was left out.
    pool = np.load(tmp_path / "run" / "n19_m1" / "design.npz")["indices"]
    assert report.samples.index.tolist() == sorted(pool.ravel() + 1)
    top = report.samples.most_memorised(1).index.item()
    page = gb.export_reports(tmp_path / "run")[0].read_text()
    first_card = page.split('<div class="card">')[1]
    assert f"<small>#{top}<" in first_card and f'"label">{frame.kind[top]}<' in first_card


@pytest.mark.slow
def test_a_released_run_of_a_table_resumes(genbound, tmp_path):
    folder = shutil.copytree(SAMPLES / "format1" / "table_run", tmp_path / "run")
    (before,) = gb.load_reports(folder)
    command = ["run", "table", "--data", ROOT / "examples" / "plants.csv", "--label", "kind"]
    command += ["--n", 19, "--m", 1, "--k1", 1, "--k2", 8]
    assert "0 to train" in genbound(*command, "--out", folder).err
    genbound(*command, "--out", tmp_path / "fresh")
    for (after,) in map(gb.load_reports, (folder, tmp_path / "fresh")):
        assert (after.train_risk, after.test_risk) == pytest.approx((before.train_risk, before.test_risk))


@pytest.mark.parametrize("row", ["{0}.5,{1},person{2}", "colour{1},shape{1},person{2}"])
def test_a_first_row_of_a_class_that_comes_again_much_later_is_no_header(saved, row):
    rows = "".join(row.format(index, index % 3, index % 400) + "\n" for index in range(800))
    table, notes = read(saved(rows), 3)
    assert len(table.values) == 800 and "no header" in notes
    assert read(saved("a,b,kind\n" + rows), 3)[0].columns == ("a", "b")


def test_a_header_of_numbers_is_found_by_the_position_of_its_label(saved):
    rows = "".join(f"{index}.5,{index % 3},c{index % 2}\n" for index in range(30))
    assert read(saved("400,402,kind\n" + rows), -1)[0].columns == ("400", "402")
