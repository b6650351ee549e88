"""CSV tables, images and captions, as people save them."""

import csv
import gzip
import importlib.util
import io
import json
import struct
import urllib.error

import numpy as np
import pytest
from PIL import Image

from genbound_jax.data import tensorflow_datasets
from genbound_jax.data.captions import first_captions, read_captioned
from genbound_jax.data.csv_table import read_csv
from genbound_jax.data.labelled import read_labelled

pytestmark = pytest.mark.filterwarnings("ignore:.*(not UTF-8|no name)")
CLEAN = "a,b,kind\n1.5,-2,café\n0.25,1000,x\n"
SEMICOLONS = "a;b;kind\n1,5;-2;café\n0,25;1000;x\n"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="file.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        SEMICOLONS,
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",,\n,,,,\n")),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("kind", "Kind").replace("é", "e\u0301").replace("-", "\u2212"),
        "sep=;\nResults by kind;;\nkind;;\n\n" + SEMICOLONS.replace("1000", "1.000"),
        'a,b,kind\n"1,5",-2,café\na,b,kind\n"0,25","1 000",x',
        ',a,b,kind\n0,1.5,-2e0,café\n1,.25,"1,000",x\n',
    ],
)
def test_csv_files_give_the_clean_result(saved, content):
    features, labels = read_csv(saved(content), "kind")
    assert features.tolist() == [[1.5, -2], [0.25, 1000]] and labels.tolist() == ["café", "x"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header"),
        ("a,b\n1,2\n", "Check `label`"),
        ("a,kind\n", "no rows"),
        ("a,kind,kind\n1,2,3\n", "2 columns named"),
        ("a;kind\n1,234;x\n2;y\n", "`decimal="),
        ("a;kind\n1,5;x\n2.5;y\n", "not a number"),
        (CLEAN + "1,5,2,x\n", "line 4"),
        (CLEAN + ",2,x\n", "line 4, column 'a'"),
        (CLEAN + "nan,2,x\n", "not a number"),
        (CLEAN + "1e99,2,x\n", "too large"),
        (CLEAN + "1,2,\n", "label is missing"),
        (CLEAN + "1,2,Café\n", "only in case"),
        (CLEAN + "1.75,998,Total\n", "totals"),
        (CLEAN + '1,2,"x\n3,4,x\n', "quote"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_csv_faults_are_named(saved, content, cause):
    with pytest.raises(ValueError, match=cause):
        read_csv(saved(content), "kind")


def test_csv_options(saved):
    path = saved("имя;a;y\nя;1,234;1\nты;2;1,0\n".encode("cp1251"))
    table = read_csv(path, "y", ignore=["имя"], decimal="comma", encoding="cp1251")
    assert table.samples.tolist() == [[1.234], [2]] and table.labels.tolist() == ["1", "1"]


PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 8, 1), dtype=np.uint8)


def test_images_from_npz_idx_and_folders(tmp_path):
    np.savez(tmp_path / "floats.npz", image=PIXELS[..., 0] / 255, label=np.arange(6) // 3)
    for folder in ("idx", "classes/0", "classes/1", "classes/.hidden"):
        (tmp_path / folder).mkdir(parents=True)
    images = tmp_path / "idx" / "train-images-idx3-ubyte.gz"
    images.write_bytes(gzip.compress(struct.pack(">4I", 0x803, 6, 8, 8) + PIXELS.tobytes()))
    (tmp_path / "idx" / "train-labels-idx1-ubyte.gz").write_bytes(
        struct.pack(">2I", 0x801, 6) + bytes([0, 0, 0, 1, 1, 1])
    )
    for index, image in enumerate(PIXELS[..., 0]):
        Image.fromarray(image.astype(np.uint16) * 257 if index == 1 else image).save(
            tmp_path / f"classes/{index // 3}/{index}.PNG"
        )
    (tmp_path / "classes/0/._0.png").write_text("a resource fork")
    for source in ("floats.npz", "idx", images, "classes"):
        data = read_labelled(str(tmp_path / source), 32)
        assert np.array_equal(data.samples, PIXELS) and data.labels.astype(int).tolist() == [0, 0, 0, 1, 1, 1]
    assert read_labelled(str(tmp_path / "classes"), 4).samples.shape == (6, 4, 4, 1)
    images.write_bytes(images.read_bytes()[:100])
    (tmp_path / "classes/1/bad.jpg").write_text("not an image")
    for source, cause in (("idx", "truncated"), ("classes", "bad.jpg")):
        with pytest.raises(ValueError, match=cause):
            read_labelled(str(tmp_path / source), 32)


def test_a_data_set_really_prepared_by_tensorflow_datasets(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    with tfds.core.registered.skip_registration():

        class Dots(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                features = {
                    "image": tfds.features.Image(shape=(8, 8, 1)),
                    "label": tfds.features.ClassLabel(num_classes=6),
                }
                return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

            def _split_generators(self, dl_manager):
                return {"train": self._generate_examples()}

            def _generate_examples(self):
                for index, image in enumerate(PIXELS):
                    Image.fromarray(image[..., 0]).save(file := io.BytesIO(), "PNG")
                    yield index, {"image": file.getvalue(), "label": index}

    Dots(data_dir=tmp_path, file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    data = read_labelled("tfds:dots", 32)
    assert sorted(data.labels) == list(range(6)) and np.array_equal(data.samples, PIXELS[data.labels])


@pytest.mark.parametrize(
    ("tensorflow", "remedy"), [(None, "pip install tensorflow"), (object(), "no network")]
)
def test_a_download_that_cannot_work_is_refused(genbound, tmp_path, monkeypatch, tensorflow, remedy):
    pytest.importorskip("tensorflow_datasets")
    find_spec = importlib.util.find_spec

    def offline(*_, **__):
        raise urllib.error.URLError("offline")

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: tensorflow if name == "tensorflow" else find_spec(name, *rest),
    )
    monkeypatch.setattr(tensorflow_datasets.urllib.request, "urlopen", offline)
    assert remedy in genbound("run", "mnist", "--out", tmp_path / "run", status=2).err


CAPTIONS = {"1.jpg": 'A "café" , by a sign .', "2.jpg": "A dog runs ."}
ONE, TWO = CAPTIONS.values()
LAYOUTS = {
    "results.csv": "image_name| comment_number| comment\n"
    f"2.jpg| 1| Later .\n2.jpg| 0   {TWO}\n1.jpg| 0| {ONE}\n",
    "results_20130124.token": f"1.jpg#0\t{ONE}\n1.jpg#1\tLater .\n2.jpg#0\t{TWO}\n",
    "dataset_flickr30k.json": json.dumps(
        {
            "images": [
                {"filename": name, "sentences": [{"raw": text}, {"raw": "Later"}]}
                for name, text in CAPTIONS.items()
            ]
        }
    ),
    "captions_val2017.json": json.dumps(
        {
            "images": [{"id": 7, "file_name": "1.jpg"}, {"id": 3, "file_name": "2.jpg"}],
            "annotations": [
                {"image_id": image, "caption": text} for image, text in ((3, TWO), (7, ONE), (3, "Later"))
            ],
        },
        indent=1,
    ),
    "captions.jsonl": "".join(
        json.dumps({"image": name, "captions": [text, "Later"]}, ensure_ascii=False) + "\n"
        for name, text in CAPTIONS.items()
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_caption_layouts(saved, tmp_path, name):
    for encoding in ("utf-8-sig", "utf-16", "cp1252", "utf-8"):
        assert (
            first_captions(saved(LAYOUTS[name].replace("\n", "\r\n\r\n").encode(encoding), name)) == CAPTIONS
        )
    with pytest.raises(ValueError, match="2 of 2 images are missing"):
        read_captioned(tmp_path)
    (tmp_path / "photos").mkdir()
    paths = [saved("", f"photos/{image}") for image in CAPTIONS]
    assert read_captioned(tmp_path) == (paths, [ONE, TWO])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no captions"),
        ("1.jpg| 0| a\nstray\n", "line 2"),
        ("1.jpg| 0| a| checked\n", "line 1"),
        ("1.jpg#0\ta\tchecked\n", "line 1"),
        ('{"image": "1.jpg"', "not valid JSON"),
        ('{"image": "1.jpg", "captions": []}', "missing"),
        ('{"image": 1, "caption": "a"}', "no text"),
        ("[1]", "missing"),
    ],
)
def test_caption_faults_are_named(saved, content, cause):
    with pytest.raises(ValueError, match=cause):
        first_captions(saved(content))


@pytest.mark.parametrize("delimiter", "|,;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
def test_kaggles_captions_after_a_spreadsheet(saved, delimiter, quoting):
    rows = [
        ["Flickr30k"],
        ["comment", "comment_number", "remarks", "image_name"],
        [ONE, " 0", "", "1.jpg"],
        [TWO, 0, "checked", "2.jpg"],
    ]
    csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(rows)
    assert first_captions(saved(file.getvalue())) == CAPTIONS
