"""Two real processes on 127.0.0.1, with two CPU devices each."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.checkpoints.samples import assert_same_bits, weights_of
from tests.train.tiny import TinyRun, exhaustive

pytestmark = pytest.mark.slow

# Attention's dropout is the same on any mesh.
FLAGS = ("--model.attention-dropout", 0.1, "--save-every", 12)
MESH = ("--data-parallel", 2, "--context-parallel", 2, "--fsdp")


@contextlib.contextmanager
def two_processes(*argv, only_second=()):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()} | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, more in enumerate([(), only_second]):
            flags = ["--processes.coordinator", f"127.0.0.1:{port}", "--processes.count", 2]
            words = [*argv, *flags, "--processes.rank", rank, *more]
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.train.on_loopback", *map(str, words)],
                cwd=Path(__file__).parents[2],
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def wait_for_step(run, step, processes):
    while run.logged_steps() < step:
        for process in processes:
            assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)


def outputs(processes, status):
    texts = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [status, status], texts
    return texts


def losses(run):
    return [row["loss"] for row in run.rows()]


def test_two_processes_resume_one_devices_run_and_stop_together_at_a_signal(tmp_path_factory):
    shared, alone = (TinyRun(tmp_path_factory.mktemp("processes"), *FLAGS) for _ in range(2))
    shared.train("--steps", 2)
    with two_processes(*shared.argv, *MESH, "--steps", 10**6) as processes:
        wait_for_step(shared, 10, processes)
        processes[1].send_signal(signal.SIGTERM)
        first, second = outputs(processes, 143)
    stopped = shared.logged_steps()
    for line in ("4 of 4 devices in 2 processes", "Resuming from step 2", f"step {stopped} is kept"):
        assert line in first
        assert line not in second
    assert len(list(shared.folder.glob(f"checkpoints/{stopped}/weights/ocdbt.process_*/d"))) == 2
    assert len(list(shared.folder.glob("best/weights/state/ocdbt.process_*/d"))) == 2

    alone.train("--steps", 10)
    np.testing.assert_allclose(losses(alone), losses(shared)[:10], rtol=1e-4)
    assert alone.rows()[9]["val_loss"] == pytest.approx(shared.rows()[9]["val_loss"], rel=1e-4)
    assert f"Resuming from step {stopped}" in shared.train("--steps", stopped + 1).out


@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", ["--tensor-parallel 4", "--tensor-parallel 2 --fsdp --optimizer.name muon"])
def test_tensor_shards_in_two_processes_resume_save_and_sample(tmp_path_factory, mesh):
    flags = ("--model.num-heads", 4, *mesh.split()[3:])
    shared, alone = (TinyRun(tmp_path_factory.mktemp("processes"), *flags) for _ in range(2))
    shared.train("--steps", 2)
    options = (*mesh.split(), "--data-parallel", "None", "--steps", 10, "--sample-tokens", 3)
    with two_processes(*shared.argv, *options) as processes:
        assert "Sample:" in outputs(processes, 0)[0]
    shared.train("--steps", 12)
    alone.train("--steps", 12)
    np.testing.assert_allclose(losses(alone), losses(shared), rtol=1e-4)


@pytest.mark.exhaustive
def test_two_processes_are_killed_resume_and_match_the_unbroken_run(tmp_path_factory):
    broken, whole, alone = (TinyRun(tmp_path_factory.mktemp("processes"), *FLAGS) for _ in range(3))
    with two_processes(*broken.argv, *MESH, "--steps", 10**6) as processes:
        wait_for_step(broken, 14, processes)
    steps = broken.logged_steps() + 5
    with two_processes(*broken.argv, *MESH, "--steps", steps, "--sample-tokens", 3) as processes:
        first, second = outputs(processes, 0)
    for line in ("rank 0 of 2", "4 of 4 devices in 2 processes", "Resuming from step", "Sample:"):
        assert line in first
        assert line not in second
    assert "rank 1 of 2" in second
    shards = broken.folder.glob(f"checkpoints/{steps}/weights/ocdbt.process_*/d")
    assert len(list(shards)) == 2
    _, best = min((row["val_loss"], row["step"]) for row in broken.rows() if "val_loss" in row)
    assert f"at step {best}. Its weights are in" in first
    assert best == steps  # this short a run still improves
    assert_same_bits(weights_of(broken.folder / "best"), weights_of(broken.folder))

    # A signal to one process stops both, at a step that is then saved.
    with two_processes(*whole.argv, *MESH, "--steps", 10**6) as processes:
        wait_for_step(whole, steps, processes)
        processes[1].send_signal(signal.SIGTERM)
        first, _ = outputs(processes, 143)
    stopped = whole.logged_steps()
    assert f"Stopped by SIGTERM at step {stopped}. The checkpoint of step {stopped} is kept" in first
    assert len(broken.rows()) == steps
    assert broken.rows()[:-1] == whole.rows()[: steps - 1]  # the last row has a validation too
    assert losses(broken) == losses(whole)[:steps]

    # One device draws the same batches, and goes on from what the two processes saved.
    alone.train("--steps", 10)
    np.testing.assert_allclose(losses(alone), losses(whole)[:10], rtol=1e-4)
    assert alone.rows()[9]["val_loss"] == pytest.approx(whole.rows()[9]["val_loss"], rel=1e-4)
    assert f"Resuming from step {steps}" in broken.train("--steps", steps + 1).out


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--data", "absent.txt", "No file matches"),
        ("--seed", "1", "seed: 0 and 1"),
        exhaustive("--out", "on/another/disk", "share under the same path"),
        exhaustive("--out", "lr[3e-4]", "Orbax misreads that path"),
    ],
)
def test_what_is_wrong_in_one_process_stops_both(run, flag, value, message):
    with two_processes(*run.argv, *MESH, only_second=(flag, value)) as processes:
        for text in outputs(processes, 2):
            assert message in text
            assert "Traceback" not in text
    assert not run.files()


def test_a_port_that_is_taken_is_refused(run, monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("it went on"))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags = f"--processes.count 2 --processes.rank 0 --processes.coordinator 127.0.0.1:{port}"
        assert f"cannot listen on port {port}" in run.refusal(*flags.split())
