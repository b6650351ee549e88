"""CSV tables, images and captions, as people save them."""

import csv
import gzip
import importlib.util
import io
import json
import struct
import urllib.error
import zipfile
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from genbound_jax.data import tensorflow_datasets
from genbound_jax.data.captions import first_captions, read_captioned
from genbound_jax.data.labelled import read_labelled
from genbound_jax.storage.text import read_text


@pytest.fixture
def saved(tmp_path):
    def save(content, name="file.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
def test_short_text_is_not_taken_for_another_encoding(saved, encoding):
    for text in ("1,é\n2,e\n", "€5\n€6\n", "a\tk\n1\t\u201cq\u201d\n2\t\u2013\n"):
        assert read_text(saved(text.encode(encoding))) == text


def test_text_too_short_to_tell_is_refused_until_its_encoding_is_named(saved):
    for encoding in ("utf-8", "cp1252"):
        assert read_text(saved("1,é\n".encode(encoding))) == "1,é\n"
    path = saved("1,é\n".encode("utf-16-le"))
    with pytest.raises(ValueError, match="name its `encoding`"):
        read_text(path)
    assert read_text(path, "utf-16-le") == "1,é\n"


PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 8, 1), dtype=np.uint8)


def read_saved(folder, pictures, suffix):
    for index, picture in enumerate(pictures):
        (folder / str(index // 3)).mkdir(exist_ok=True)
        picture.save(folder / str(index // 3) / f"{index}.{suffix}")
    return read_labelled(str(folder), 32).samples.astype(int)


@pytest.mark.parametrize(
    ("dtype", "white", "suffix"),
    [
        (np.float32, 1, "tif"),
        (np.float32, 255, "tif"),
        (np.float32, 1e-6, "tif"),
        (np.int32, 255, "tif"),
        (np.int32, 2**31 - 1, "tif"),
        (np.uint16, 255, "png"),
        (np.uint16, 4095, "png"),
    ],
)
def test_deep_pictures_keep_their_levels(tmp_path, dtype, white, suffix):
    dimmed = PIXELS // np.arange(1, 7).reshape(-1, 1, 1, 1)
    dimmed[0, 0, 0] = 255
    pictures = [Image.fromarray((image / 255 * white).astype(dtype)) for image in dimmed[..., 0]]
    assert abs(read_saved(tmp_path, pictures, suffix) - dimmed).max() <= 1


@pytest.mark.parametrize(("ink", "expected"), [(0, 255 - PIXELS), (255, PIXELS)])
def test_ink_on_a_transparent_background(tmp_path, ink, expected):
    pictures = [Image.fromarray(np.dstack([np.full((8, 8, 3), ink, np.uint8), alpha])) for alpha in PIXELS]
    np.testing.assert_array_equal(read_saved(tmp_path, pictures, "png"), expected)


def test_blank_pictures_are_refused(tmp_path):
    with pytest.raises(ValueError, match="read as the same one"):
        read_saved(tmp_path, [Image.new("L", (8, 8))] * 6, "png")


def test_every_picture_is_read_and_other_files_are_counted(tmp_path):
    names = ["a/0.jfif", "a/deeper/1.png", "a/2.tga", "b/3", "b/x/y/4.pcx", "stray.png"]
    for name, image in zip(names, PIXELS[..., 0], strict=True):
        (tmp_path / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "train" / name, None if "." in name else "PNG")
    (tmp_path / "train" / "b" / "notes.txt").write_text("Taken in May.")
    with pytest.warns(UserWarning, match=r"2 of 7 files .* stray\.png, b.notes\.txt"):
        assert read_labelled(str(tmp_path / "train"), 32).labels.tolist() == list("aaabb")
    with pytest.raises(ValueError, match="look like no classes"):
        read_labelled(str(tmp_path), 32)


@pytest.mark.parametrize("keys", [("features", "labels"), ("X", "y")])
def test_usual_keys_of_an_npz(tmp_path, keys):
    np.savez(tmp_path / "data.npz", **dict(zip(keys, (np.eye(4), [0, 0, 1, 1]), strict=True)))
    samples, labels, *_ = read_labelled(str(tmp_path / "data.npz"), 32)
    assert samples.tolist() == np.eye(4).tolist() and labels.tolist() == [0, 0, 1, 1]


def test_a_sound_file_of_the_wrong_kind_is_named(genbound, tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(3))
    safetensors.numpy.save_file({"masks": np.zeros(3)}, tmp_path / "a.safetensors")
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", b"never opened")
    for name, kind in (("a.npy", "one array"), ("a.safetensors", "a safetensors"), ("a.pt", "a PyTorch")):
        for command in (["estimate"], ["run", "table", "--data"], ["run", "table", "--label", "y", "--data"]):
            said = genbound(*command, tmp_path / name, status=2).err
            assert f"is {kind}" in said and "damaged" not in said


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


def pretend_installed(monkeypatch, **packages):
    """Each package is found or not, as told."""
    find_spec = importlib.util.find_spec

    def pretend(name, *rest):
        return (packages[name] or None) if name in packages else find_spec(name, *rest)

    monkeypatch.setattr(importlib.util, "find_spec", pretend)


@pytest.mark.parametrize(("is_installed", "file_format"), [(True, "array_record"), (False, "tfrecord")])
def test_a_data_set_is_prepared_in_a_format_that_can_be_read(monkeypatch, is_installed, file_format):
    tfds, builder = mock.Mock(), mock.Mock()
    tfds.core.DatasetNotFoundError = tfds.core.read_only_builder.builder_from_files.side_effect = LookupError
    tfds.builder.return_value = builder
    pretend_installed(monkeypatch, tensorflow=True, array_record=is_installed)
    monkeypatch.setattr(tensorflow_datasets, "_require_network", lambda name: None)
    monkeypatch.setattr(tensorflow_datasets, "_hide_gpus_from_tensorflow", lambda: None)
    assert tensorflow_datasets._builder(tfds, "dots") is builder
    assert tfds.builder.call_args.kwargs["file_format"] == file_format


def test_a_data_set_really_prepared_by_tensorflow_datasets(tmp_path, monkeypatch):
    pytest.importorskip("array_record")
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
    pretend_installed(monkeypatch, array_record=False)
    with pytest.raises(ValueError, match="pip install array_record"):
        read_labelled("tfds:dots", 32)


@pytest.mark.parametrize(("tensorflow", "remedy"), [(False, "pip install tensorflow"), (True, "no network")])
def test_a_download_that_cannot_work_is_refused(genbound, tmp_path, monkeypatch, tensorflow, remedy):
    pytest.importorskip("tensorflow_datasets")

    def offline(*_, **__):
        raise urllib.error.URLError("offline")

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    pretend_installed(monkeypatch, tensorflow=tensorflow)
    monkeypatch.setattr(tensorflow_datasets.urllib.request, "urlopen", offline)
    assert remedy in genbound("run", "mnist", "--out", tmp_path / "run", status=2).err


CAPTIONS = {"1.jpg": 'A "café" , by a sign .', "2.jpg": "A dog runs ."}
ONE, TWO = CAPTIONS.values()
QUOTED = ONE.replace('"', '""')
LAYOUTS = {
    "results.csv": "image_name| comment_number| comment\n"
    f"2.jpg| 1| Later .\n2.jpg| 0   {TWO}\n1.jpg| 0| {ONE}\n",
    "captions.txt": f'image,caption\n2.jpg,{TWO}\n2.jpg,"Later , too ."\n1.jpg,"{QUOTED}"\n',
    "captions.csv": f"image,caption\n1.jpg,{ONE}\n2.jpg,{TWO}\n",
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
