"""The Flax models against transformers."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax.serialization import msgpack_serialize
from PIL import Image

import genbound_jax as gb
from genbound_jax.data import pictures
from genbound_jax.models.checkpoints import locate
from genbound_jax.models.clip import load_clip, pixel_statistics, tokenize
from genbound_jax.models.resnet import load_resnet, preprocess

TEXTS = ["A dog's  ball, 42!", "the café", "dog " * 100]


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("torch").manual_seed(0)
    return pytest.importorskip("transformers")


@pytest.mark.slow
@pytest.mark.data
def test_resnet_50_matches_transformers_on_real_images(transformers, real_data):
    import torch

    try:
        folder = locate("microsoft/resnet-50")
    except ValueError as error:
        pytest.skip(str(error))
    model, variables = load_resnet(folder)
    photos = sorted((real_data / "data" / "coco_captions").rglob("*.jpg"))[:3]
    x = np.asarray(preprocess(pictures.stack(map(pictures.open_picture, photos), 3, 224), 224))
    with torch.no_grad():
        theirs = (
            transformers.ResNetModel.from_pretrained(folder)
            .eval()(torch.tensor(x).permute(0, 3, 1, 2))
            .pooler_output
        )
    assert theirs.max() > 1
    np.testing.assert_allclose(jax.jit(model.apply)(variables, x), theirs[..., 0, 0], atol=1e-3, rtol=0)


def save_clip(transformers, folder, **config):
    """A random checkpoint with a small real BPE tokenizer. No weight keeps a trivial starting value."""
    import tokenizers
    import torch

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = ["d o", "do g</w>", "t h", "th e</w>"]
    words = [
        *letters,
        *(letter + "</w>" for letter in letters),
        *(merge.replace(" ", "") for merge in merges),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    config["text_config"] = {"eos_token_id": len(words) - 1, "bos_token_id": len(words) - 2} | config.get(
        "text_config", {}
    )
    model = transformers.CLIPModel(transformers.CLIPConfig(**config)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.02 * torch.randn_like(weight) * (weight.ndim < 2)
    model.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({word: index for index, word in enumerate(words)}))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    return model


TINY = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY_CLIP = {
    "text_config": TINY | {"vocab_size": 600, "eos_token_id": 2},
    "vision_config": TINY | {"image_size": 16, "patch_size": 8, "hidden_act": "gelu"},
    "projection_dim": 8,
}


@pytest.mark.slow
@pytest.mark.parametrize("config", [TINY_CLIP, {}], ids=["tiny", "ViT-B/32"])
def test_clip_matches_transformers_from_pixels_and_text(transformers, tmp_path, config):
    import torch

    theirs = save_clip(transformers, tmp_path, **config)
    model, variables = load_clip(tmp_path)
    rng, side = np.random.default_rng(0), model.vision.image_size
    photos = [
        Image.fromarray(rng.integers(256, size=shape, dtype=np.uint8))
        for shape in ((301, 230, 3), (50, 81, 3), (64, 64))
    ]
    tokenizer = transformers.CLIPTokenizer.from_pretrained(tmp_path)
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": side}, crop_size=side)
    inputs = tokenizer(TEXTS, padding=True, truncation=True, max_length=77, return_tensors="pt") | processor(
        photos, return_tensors="pt"
    )
    with torch.no_grad():
        expected = theirs(**inputs)
    tokens, (mean, spread) = (
        tokenize(tmp_path, TEXTS, model.text),
        pixel_statistics(tmp_path),
    )
    np.testing.assert_array_equal(tokens, inputs["input_ids"])
    tokenizer.save_pretrained(tmp_path)
    np.testing.assert_array_equal(tokenize(tmp_path, TEXTS, model.text), tokens)
    ours = gb.objectives.normalize(
        jax.jit(model.apply)(variables, (pictures.stack(photos, 3, side) - mean) / spread, tokens)
    )
    np.testing.assert_allclose(
        ours, np.stack([expected.image_embeds, expected.text_embeds], 1), atol=1e-4, rtol=0
    )
    shutil.rmtree(tmp_path)


@pytest.mark.slow
def test_flax_checkpoints_load_and_pickles_do_not(transformers, tmp_path):
    save_clip(transformers, tmp_path, **TINY_CLIP)
    _, variables = load_clip(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="pickle"):
        load_clip(tmp_path)
    (tmp_path / "flax_model.msgpack").write_bytes(msgpack_serialize(variables["params"]))
    jax.tree.map(np.testing.assert_array_equal, load_clip(tmp_path)[1], variables)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["frozen", "full"])
@pytest.mark.parametrize("task", ["cifar10", "clip"])
def test_pretrained_tasks_learn_their_training_half(
    transformers, genbound, tmp_path, monkeypatch, task, backbone
):
    model, pixels = (
        tmp_path / "model",
        np.random.default_rng(0).integers(256, size=(16, 2, 2, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2),
    )
    if task == "clip":
        save_clip(transformers, model, **TINY_CLIP)
        for index, image in enumerate(pixels):
            Image.fromarray(image).save(tmp_path / f"{index}.png")
        data = tmp_path / "captions.token"
        data.write_text("".join(f"{index}.png#0\t{chr(97 + index)} dog\n" for index in range(16)))
    else:
        transformers.ResNetForImageClassification(
            transformers.ResNetConfig(depths=[1], hidden_sizes=[64], embedding_size=16)
        ).save_pretrained(model)
        monkeypatch.setattr("genbound_jax.tasks.cifar10.SIDE", 16)
        np.savez(data := tmp_path / "images.npz", image=pixels, label=np.arange(16) % 2)
    flags = ("--n", 8, "--k2", 2, "--epochs", 150, "--optimizer", "adam", "--learning-rate", 0.005)
    flags += ("--out", tmp_path / "run")
    genbound("run", task, "--data", data, "--checkpoint", model, "--backbone", backbone, *flags)
    (report,) = gb.load_reports(tmp_path / "run")
    assert report.train_risk < 0.1 < report.gap
    assert len(list(tmp_path.glob("run/features/*.npz"))) == (backbone == "frozen")
