"""Signals, damage, a full disk and a lack of memory: each leaves a run that resumes, and says so."""

import contextlib
import errno
import os
import resource
import shutil
import signal

import jax
import pytest
from orbax.checkpoint import v1 as ocp

import jaxattn
from jaxattn.checkpoints.store import checksums, runs
from jaxattn.model.weights import named_weights
from jaxattn_train import loop, trainer
from jaxattn_train.job import Job
from jaxattn_train.out_of_memory import explaining_memory
from jaxattn_train.runs import lock
from jaxattn_train.runs.metrics import MetricsLog
from jaxattn_train.runs.progress import ProgressDisplay
from tests.checkpoints.samples import assert_same_bits, weights_of
from tests.train.tiny import command, signal_at

EXHAUSTED = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9.00GiB."


@contextlib.contextmanager
def before(owner, name, action):
    """Call `action` at the start of each call of the named function."""
    original = getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *args, **keywords: (action(), original(*args, **keywords))[1])
        yield


def raising(error):
    def action():
        raise error

    return action


def sending(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


@pytest.mark.slow
def test_each_signal_saves_first_and_the_run_resumes_to_the_bit(fresh, unbroken):
    handler = signal.getsignal(signal.SIGINT)
    with signal_at(1, signal.SIGINT), before(ocp, "save_checkpointables", sending(signal.SIGINT)):
        assert "Stopped by SIGINT at step 2. The checkpoint of step 2 is kept" in fresh.train(status=130).out
    with before(runs, "seal_step", sending(signal.SIGTERM, signal.SIGINT)):  # a save that was due anyway
        assert "Stopped by SIGTERM at step 5" in fresh.train(status=143).out
    with before(loop.Loop, "_validate", sending(signal.SIGTERM)):
        fresh.train("--save-every", 0, status=143)
    assert fresh.checkpoints() == ["10", "5"]
    with signal_at(19, signal.SIGTERM), before(trainer, "sample_text", raising(AssertionError())):
        out = fresh.train("--save-every", 0, "--sample-tokens", 3, status=143).out
    assert "Finished" in out
    assert runs.read_run(fresh.folder).train["finished"]
    assert fresh.rows() == unbroken.rows()
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize(
    ("handler", "status", "last"), [(signal.SIG_DFL, 129, "22"), (signal.SIG_IGN, 0, "23")]
)
def test_a_hang_up_saves_first_unless_nohup_ignores_it(finished, handler, status, last):
    earlier = signal.signal(signal.SIGHUP, handler)
    try:
        with signal_at(21, signal.SIGHUP):
            finished.train("--steps", 23, status=status)
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert finished.checkpoints() == ["20", last]


def test_a_run_whose_output_is_gone_saves_first(finished):
    with before(ProgressDisplay, "show", raising(BrokenPipeError())):
        finished.train("--steps", 30, status=141)
    assert (finished.checkpoints(), finished.logged_steps()) == (["20", "22"], 22)


@pytest.mark.parametrize(
    ("owner", "name", "steps"), [(loop, "compile_step", 30), (trainer, "sample_text", 20)]
)
def test_ctrl_c_with_nothing_to_save_stops_at_once(finished, owner, name, steps):
    files = finished.files()
    with before(owner, name, raising(KeyboardInterrupt())):
        assert finished.train("--steps", steps, "--sample-tokens", 3, status=130).err == "Interrupted.\n"
    assert finished.files() == files


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("harm", [flip_a_bit, cut_short, os.remove])
def test_harm_to_any_file_of_a_step_is_found(finished, harm):
    assert runs.newest_sound_step(finished.folder) == (20, {})
    step = finished.folder / "checkpoints/20"
    files = {path: data for path, data in finished.files().items() if step in path.parents and data}
    assert len(files) > 10
    for path, data in files.items():
        harm(path)
        sound, damaged = runs.newest_sound_step(finished.folder)
        assert (sound, list(damaged)) == (15, [20]), path
        assert path.name == runs.STEP_FILE or path.relative_to(step).as_posix() in damaged[20]
        path.write_bytes(data)


def test_a_damaged_checkpoint_and_half_a_row_fall_back_to_the_one_before(finished, unbroken):
    flip_a_bit(largest_file(finished.folder / "checkpoints/20/optimizer"))
    (finished.folder / "checkpoints/25.unfinished.orbax-checkpoint-tmp").mkdir()
    with (finished.folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 21, "lo')
    out = finished.train().out
    assert "step 20 is damaged: the file 'optimizer/" in out
    assert "Resuming from step 15" in out
    assert finished.rows() == unbroken.rows()
    assert [name[:10] for name in finished.checkpoints()] == ["15", "20", "20.damaged"]


def test_readers_of_a_damaged_run_take_the_step_before_and_change_nothing(finished, tmp_path, caplog):
    earlier = weights_of(finished.folder / "checkpoints/15")
    flip_a_bit(largest_file(finished.folder / "checkpoints/20/weights"))
    shutil.rmtree(finished.folder / "checkpoints/15/optimizer")  # which they do not need
    files, said = finished.files(), "step 20 is damaged, so that of step 15 is used"

    assert_same_bits(named_weights(jaxattn.load(finished.folder, dtype="float32")), earlier)
    assert said in caplog.text
    for name, *words in (("export", tmp_path / "out"), ("generate", "--prompt", "a", "--max-new-tokens", 1)):
        result = command(name, finished.folder, *words, "--dtype", "float32")
        assert result.status == 0
        assert said in result.out + result.err
    assert_same_bits(weights_of(tmp_path / "out"), earlier)
    with pytest.raises(jaxattn.CheckpointError, match=r"step 20 in .* is damaged"):
        jaxattn.load(finished.folder / "checkpoints/20")
    assert finished.files() == files
    assert "Every checkpoint" in finished.refusal("--steps", 30)


@pytest.mark.parametrize(
    ("owner", "name", "error", "message"),
    [
        (checksums, "_entry", PermissionError(errno.EACCES, "Permission denied"), "Permission denied"),
        (ocp, "load_checkpointables", OSError(errno.EMFILE, "Too many open files"), "Too many open files"),
        (ocp, "load_checkpointables", MemoryError(), "The host is out of memory"),
        (ocp, "load_checkpointables", ValueError(EXHAUSTED), "with --fsdp"),
    ],
)
def test_a_fault_of_the_machine_condemns_no_checkpoint(finished, owner, name, error, message):
    files = finished.files()
    with before(owner, name, raising(error)):
        assert message in finished.train("--steps", 21, status=2).err
    assert finished.files() == files


@contextlib.contextmanager
def no_room_in(owner, name, size):
    """During that function the system itself refuses to let a file grow past `size`."""
    original, limits = getattr(owner, name), resource.getrlimit(resource.RLIMIT_FSIZE)

    def limited(*args, **keywords):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            return original(*args, **keywords)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, limited)
        patch.setattr("sys.dont_write_bytecode", True)  # an import meanwhile would leave a cut-off file
        yield


@pytest.mark.slow
def test_a_full_disk_at_any_write_leaves_the_run_to_resume(fresh, unbroken):
    def fail(owner, name, size):
        with no_room_in(owner, name, size):
            error = fresh.train(status=2).err
        assert os.strerror(errno.EFBIG) in error
        return error

    assert "No checkpoint was written" in fail(runs, "write_run", 100)
    with signal_at(14, signal.SIGTERM):
        fresh.train("--save-every", 0, status=143)
    half_a_row = (fresh.folder / "metrics.jsonl").stat().st_size + 20
    for write in [
        (runs, "write_run", 100),
        (MetricsLog, "write", half_a_row),
        (ocp, "save_checkpointables", 20_000),  # the tensors, which TensorStore writes
        (runs, "seal_step", 100),
    ]:
        assert "The checkpoint of step 15 is kept" in fail(*write)
        assert runs.saved_steps(fresh.folder) == [15]
    assert "Resuming from step 15" in fresh.train().out
    assert fresh.rows() == unbroken.rows()
    assert fresh.checkpoints() == ["15", "20"]
    assert sorted(os.listdir(fresh.folder)) == sorted(os.listdir(unbroken.folder))


def test_a_first_start_that_wrote_only_its_tokenizer_may_try_again(fresh):
    def write_the_tokenizer_alone():
        (fresh.folder / "tokenizer.json").write_text("{}")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with before(runs, "write_run", write_the_tokenizer_alone):
        fresh.train(status=2)
    with lock.hold(fresh.folder) as marker:
        assert sorted(os.listdir(fresh.folder)) == [marker, ".lock", "tokenizer.json"]


def test_a_run_whose_folder_was_replaced_writes_nothing_into_the_new_one(finished):
    def replace_the_folder():
        shutil.rmtree(finished.folder)
        finished.folder.mkdir()

    with before(ProgressDisplay, "show", replace_the_folder):
        assert "was removed or replaced" in finished.train("--steps", 21, "--eval-tokens", 0, status=2).err
    assert os.listdir(finished.folder) == []


@pytest.mark.parametrize(
    ("owner", "name", "cure", "kept"),
    [
        (loop, "compile_step", "raise --accumulation-steps (now 2)", 20),
        (loop.Loop, "_read_row", "add --remat; or lower --batch-size (now 4)", 20),
        (loop.Loop, "_validate", "--eval-tokens 0", 21),
        (trainer, "sample_text", "--sample-tokens 0", 21),
    ],
)
def test_a_lack_of_memory_names_the_settings_that_help(finished, owner, name, cure, kept):
    with before(owner, name, raising(jax.errors.JaxRuntimeError(EXHAUSTED))):
        error = finished.train("--steps", 21, "--sample-tokens", 3, status=2).err
    assert f"The device is out of memory. {EXHAUSTED}" in error
    assert cure in error
    assert "--dry-run" in error
    assert f"The checkpoint of step {kept} is kept" in error
    assert finished.logged_steps() == kept


def test_no_batch_size_helps_a_state_that_does_not_fit(fresh):
    with before(Job, "first_weights", lambda: jax.numpy.zeros(2**50, "int8").block_until_ready()):
        error = fresh.train(status=2).err
    assert "out of memory" in error
    assert "--fsdp" in error
    assert "--batch-size" not in error
    assert not fresh.files()


@pytest.mark.parametrize(
    ("error", "explained"),
    [
        (
            jax.errors.JaxRuntimeError(f"INTERNAL: Autotuning failed for HLO: %dot with error: {EXHAUSTED}"),
            True,
        ),
        (
            jax.errors.JaxRuntimeError("INTERNAL: Failed to load in-memory CUBIN: CUDA_ERROR_OUT_OF_MEMORY"),
            True,
        ),
        (jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS"), False),
        (ValueError("RESOURCE_EXHAUSTED: Error writing 'x': No space left [os_error_code='28']"), False),
        (jaxattn.InputError("No file matches 'out of memory.txt'."), False),
    ],
)
def test_what_counts_as_a_full_device(error, explained):
    with pytest.raises((ValueError, RuntimeError)) as caught, explaining_memory("The cure."):
        raise error
    assert "The cure." in str(caught.value) if explained else caught.value is error
