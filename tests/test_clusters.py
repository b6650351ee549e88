"""Several processes, schedulers and shared file systems."""

import errno
import signal
import socket
import sys
import types

import jax
import pytest
from helpers import finish, on_cpus, start

import genbound_jax as gb
from genbound_jax.cli import running
from genbound_jax.data import tensorflow_datasets
from genbound_jax.tasks.flags import Machine


@pytest.mark.slow
def test_host_0_prepares_first_and_sigterm_ends_every_host(tmp_path):
    script = """
import pathlib, sys, time
from genbound_jax.cli.running import run
from genbound_jax.tasks.flags import RunFlags
from genbound_jax.tasks.defaults import load_task

address, host, prepared = sys.argv[1], int(sys.argv[2]), pathlib.Path(sys.argv[3])

def load(name, flags):
    if host == 0:
        time.sleep(1)
        prepared.touch()
    print(prepared.exists(), flush=True)
    return load_task(name, flags)

machine = {"distributed": True, "coordinator": address, "processes": 2, "process_id": host}
run("synthetic", RunFlags(out=prepared.with_name("run"), **machine), load)
"""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    hosts = [
        start("-c", script, address, host, tmp_path / "prepared", module=None, env=on_cpus(1))
        for host in "01"
    ]
    try:
        for host in hosts:
            assert next(line for line in host.stdout if "Gloo" not in line) == "True\n"
        for host in hosts:
            host.send_signal(signal.SIGTERM)
        for host in hosts:
            finish(host, -signal.SIGTERM)
    finally:
        for host in hosts:
            host.kill()


@pytest.mark.parametrize(
    ("coordinator", "gpus", "visible", "expected"),
    [
        ("127.0.0.1:1", (), None, (1,)),
        ("127.0.0.1:1", (2, 3), None, (2, 3)),
        ("127.0.0.1:1", (), "3", None),
        ("first.invalid:1", (), None, None),
    ],
)
def test_processes_of_one_host_take_their_own_gpus(monkeypatch, coordinator, gpus, visible, expected):
    given = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: given.update(options))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    running._join(Machine(distributed=True, coordinator=coordinator, processes=2, process_id=1, gpus=gpus))
    assert given["local_device_ids"] == expected


def test_tensorflow_gets_no_gpu_before_it_prepares(monkeypatch):
    calls = []

    def missing(*_, **__):
        raise LookupError

    builder = types.SimpleNamespace(download_and_prepare=lambda: calls.append("prepare"))
    files = types.SimpleNamespace(builder_from_files=missing)
    core = types.SimpleNamespace(read_only_builder=files, DatasetNotFoundError=LookupError)
    config = types.SimpleNamespace(set_visible_devices=lambda *arguments: calls.append(arguments))
    monkeypatch.setitem(sys.modules, "tensorflow", types.SimpleNamespace(config=config))
    for check in ("_require_tensorflow", "_require_network"):
        monkeypatch.setattr(tensorflow_datasets, check, lambda *_: None)
    tensorflow_datasets._builder(types.SimpleNamespace(core=core, builder=lambda *_, **__: builder), "dots")
    assert calls == [([], "GPU"), "prepare"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_requeued_job_gets_its_folder_on_a_file_system_without_locks(monkeypatch, tmp_path, code):
    def flock(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    (tmp_path / ".lock").write_text("1\nanother-node\n")
    design = gb.draw_design(0, pool_size=4, n=2, k1=1, k2=2)
    with pytest.warns(UserWarning, match="no locks"):
        gb.sweep(
            0, lambda key, x: x.sum(), lambda total, x: total + x, jax.numpy.ones(4), design, out=tmp_path
        )
    assert list(tmp_path.glob("runs/*.npz"))


@pytest.mark.parametrize("chosen", [None, "memory://bucket/programs"])
def test_the_compilation_cache_is_our_folder_or_the_users_url(monkeypatch, tmp_path, chosen):
    settings = {}
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", chosen or "")
    monkeypatch.chdir(tmp_path)
    running._use_cache()
    assert settings["jax_compilation_cache_dir"] == (chosen or str(tmp_path / "genbound-jax"))
    assert [path.name for path in tmp_path.iterdir()] == ([] if chosen else ["genbound-jax"])
