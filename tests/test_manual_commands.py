"""The manual's shell commands, run as they are printed but at small sizes, on stand-ins for users' files."""

import json
import re
import runpy
import shlex
import socket
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, draw_masks, finish, on_cpus, start
from manual import PAGES, blocks
from PIL import Image
from sklearn.datasets import load_digits

# The start of each command that no test runs as it is printed, and why.
NOT_RUN = {
    "pip install": "It installs packages. test_project.py installs the wheel and runs the README's example.",
    "make": "It installs packages. The command of `make run`, `python -m experiments.synthetic`, runs here.",
    "srun": "It needs Slurm. Its flags are parsed in test_manual.py, and two hosts without Slurm run here.",
    "python examples/language_model.py": "It downloads a model. test_language_model.py gives it a tiny one.",
}
# The flags that make a command small. They follow the manual's own, and so replace them.
TINY = "--n 8 --k1 1 --k2 4 --epochs 1"
SMALL = {
    "python -m experiments.constants": "",
    "python -m experiments.tightest": "",
    "python -m experiments.synthetic --protocol published": "--n 20 --m 1 --k1 1 --k2 4 --epochs 1",
    "python -m experiments.cifar10": f"{TINY} --m 2 --checkpoint tiny_resnet",
    "python -m experiments.clip": TINY,
    "python -m experiments.synthetic": f"{TINY} --m 1",
    "python -m experiments": f"{TINY} --m 2",
    "genbound run table": f"{TINY} --m 1",
    "genbound run": TINY,
}


def commands_of(script):
    """Each command as a list of words. One that the manual puts in the background ends in `&`."""
    lines = script.replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def look_up(words, table):
    """The entry of the first key that the command starts with."""
    return next((entry for key, entry in table.items() if " ".join(words).startswith(key)), None)


def write_outputs(path):
    embeddings = np.random.default_rng(0).normal(size=(1, 4, 12, 2, 4))
    np.savez(path, masks=draw_masks(12, 1, 4), embeddings=embeddings, labels=np.arange(24).reshape(12, 2) % 3)


def write_one_model(path):
    embeddings = np.random.default_rng(len(path.name)).normal(size=(30, 4))
    np.savez(path, embeddings=embeddings, labels=np.arange(30) % 3)


def write_scans(path):
    rng, patient = np.random.default_rng(0), np.repeat(np.arange(30), 2)
    scans = {"patient_id": patient, "size": rng.normal(size=60), "diagnosis": np.where(patient % 2, "a", "b")}
    pd.DataFrame(scans).to_csv(path, index=False)


def write_problem(path):
    tables = {"loss_table": [[0, 1], [0, 0]], "algorithm_table": [[0.5, 0.5], [0, 1]]}
    path.write_text(json.dumps({"n": 1, "m": 1, "mu": [0.5, 0.5], **tables}))


def write_audit(folder):
    rng = np.random.default_rng(0)
    for number in range(8):
        run = folder / f"experiment-{number}_8"
        (run / "logits").mkdir(parents=True)
        np.save(run / "keep.npy", rng.random(40) < 0.5)
        np.save(run / "logits" / "0000000020_0002.npy", rng.normal(size=(40, 1, 2, 3)))
    np.save(folder / "y_train.npy", np.arange(40) % 3)


def digit_pictures():
    """Forty real fours and nines, of 24 pixels a side."""
    digits = load_digits()
    chosen = np.flatnonzero(np.isin(digits.target, [4, 9]))[:40]
    return (15 * digits.images[chosen]).astype(np.uint8).repeat(3, 1).repeat(3, 2), digits.target[chosen]


def write_pictures(path):
    pictures, labels = digit_pictures()
    np.savez(path, image=np.pad(pictures, ((0, 0), (2, 2), (2, 2))), label=labels)


def write_captions(folder):
    folder.mkdir()
    lines = []
    for index, (picture, label) in enumerate(zip(*digit_pictures(), strict=True)):
        Image.fromarray(picture).save(folder / f"{index}.png")
        lines.append(f"{index}.png#0\tsample {index} of the digit {label}\n")
    (folder / "captions.token").write_text("".join(lines))


def write_backbone(folder):
    """It stands in for the download of ResNet-50."""
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(depths=[1], hidden_sizes=[16], embedding_size=8)
    transformers.ResNetForImageClassification(config).save_pretrained(folder)


STAND_INS = {
    "runs.npz": write_outputs,
    "model.npz": write_one_model,
    "baseline.npz": write_one_model,
    "scans.csv": write_scans,
    "problem.json": write_problem,
    "exp/cifar10": write_audit,
    "mnist_4_9.npz": write_pictures,
    "cifar10_4000.npz": write_pictures,
    "coco_captions": write_captions,
    "tiny_resnet": write_backbone,
}


def run_hosts(commands, folder):
    """Each host is a process of its own. They meet on a free port of this machine, and not the manual's."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = []
    for _, *arguments in commands:
        arguments[arguments.index("--coordinator") + 1] = address
        hosts.append(start(*arguments, "--m", 1, cwd=folder, env=on_cpus(1)))
    try:
        return "".join(finish(host)[0] for host in hosts)
    finally:
        for host in hosts:
            host.kill()


@pytest.fixture
def run_command(genbound, monkeypatch, capsys):
    """Runs a command in this process, which saves starting JAX for each, and returns what it printed."""

    def run(words):
        match words:
            case ["genbound", *arguments]:
                return "".join(genbound(*arguments))
            case ["python", "-m", module, *arguments]:
                monkeypatch.setattr(sys, "argv", [module, *arguments])
                monkeypatch.delitem(sys.modules, module, raising=False)
                runpy.run_module(module, run_name="__main__")
            case ["python", script, *arguments]:
                if "import torch" in (ROOT / script).read_text():
                    pytest.importorskip("torch")
                monkeypatch.setattr(sys, "argv", [script, *arguments])
                runpy.run_path(script, run_name="__main__")
            case _:
                pytest.fail(f"Teach this test to run {words}, or give the reason in NOT_RUN.")
        return "".join(capsys.readouterr())

    return run


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
@pytest.mark.usefixtures("quick_compilation")
def test_the_commands_of_a_page_run_in_order(page, run_command, tmp_path, monkeypatch):
    printed = commands_of("".join(blocks(page, "sh")))
    runnable = [words for words in printed if not look_up(words, NOT_RUN)]
    if not runnable:
        pytest.skip(" ".join(dict.fromkeys(look_up(words, NOT_RUN) for words in printed)))

    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    hosts, output = [], ""
    for words in runnable:
        small = [word for word in words if word != "&"] + (look_up(words, SMALL) or "").split()
        for name in STAND_INS.keys() & small:
            if not (tmp_path / name).exists():
                STAND_INS[name](tmp_path / name)
        if "--distributed" in words:
            hosts.append(small)
        else:
            output += run_command(small)
    if hosts:
        output += run_hosts(hosts, tmp_path)

    assert re.search(r"gap|upper bound", output), output
    assert "diverged" not in output
