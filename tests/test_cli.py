import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from jaxattn import cli
from jaxattn.utils.terminal import printable


def jaxattn(*argv, cwd=None):
    """Run the command in a new process, which lists its imports on stderr."""
    command = [sys.executable, "-X", "importtime", "-m", "jaxattn", *argv]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False)


MODEL = Path(__file__).parent / "formats/model_v1/model"
SLOW_TO_IMPORT = {
    "jax",
    "fastapi",
    "flax",
    "numpy",
    "orbax",
    "matplotlib",
    "tensorboard",
    "tokenizers",
    "huggingface_hub",
}


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["--help"], "train "),
        (["--version"], f"jaxattn {version('jaxattn')}"),
        *(([name, "--help"], f"usage: jaxattn {name}") for name in cli.COMMANDS),
    ],
)
def test_help_and_version_import_nothing_slow_nor_the_users_train_py(tmp_path, argv, expected):
    (tmp_path / "train.py").write_text("raise SystemExit(9)")
    result = jaxattn(*argv, cwd=tmp_path)
    assert result.returncode == 0
    assert expected in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "jaxattn.cli" in imported
    assert imported & SLOW_TO_IMPORT == set()


def test_the_help_lists_every_command(capsys):
    cli.main([])
    listing = capsys.readouterr().out.partition("commands:\n")[2].partition("\n\n")[0]
    assert dict(line.split(maxsplit=1) for line in listing.splitlines()) == cli.COMMANDS


@pytest.mark.parametrize(
    ("argv", "message"), [(["trian"], "'trian' is not a command"), (["train", "--steps", "0"], "steps is 0")]
)
def test_bad_input_exits_2_without_a_traceback(argv, message):
    result = jaxattn(*argv)
    assert result.returncode == 2
    assert f"error: {message}" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("platform", "argv", "cause"),
    [
        ("cuda", ["train"], "cuda|JAX_PLATFORMS is here"),
        pytest.param("typo", ["convert", MODEL, "converted"], "typo", marks=pytest.mark.exhaustive),
    ],
)
def test_a_backend_that_cannot_start_is_named_with_a_cure(tmp_path, monkeypatch, platform, argv, cause):
    monkeypatch.setenv("JAX_PLATFORMS", platform)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = jaxattn(*argv, cwd=tmp_path)
    assert result.returncode == 2
    assert re.search(f"error: JAX cannot start a device: .*({cause}).*JAX_PLATFORMS=cpu", result.stderr, re.S)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("words", [["--steps", "1\x1b[2J"], ["--x\x1b[2J"], ["--model.x\x1b[2J"]])
def test_a_wrong_argument_of_train_cannot_steer_the_terminal(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["train", *words])
    text = "".join(capsys.readouterr())
    assert "\x1b[2J" not in text
    assert "x1b[2J" in text


def test_control_characters_are_spelled_out_and_other_text_is_kept():
    assert printable("a\x1b[2J\r\x9b\u202e\udcff") == r"a\x1b[2J\r\x9b\u202e\udcff"
    assert printable("[red]é\t日本\n") == "[red]é\t日本\n"


@pytest.mark.slow
def test_a_cached_program_that_was_cut_short_is_replaced_without_a_word(tmp_path):
    code = """if True:
        import jax, pathlib, resource, sys
        from jaxattn.utils.compilation_cache import keep_compiled_programs

        def start():
            jax.clear_caches()
            assert jax.jit(lambda x: 2 * x + 1)(3) == 7
            (entry,) = pathlib.Path(sys.argv[1]).rglob("jit__lambda*-cache")
            return entry

        keep_compiled_programs()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # a disk that is all but full
        assert start().stat().st_size == 100
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert start().stat().st_size > 100
        start()
    """
    environment = {name: value for name, value in os.environ.items() if "_CACHE" not in name}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-B", "-c", code, tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Warning: a compiled program could not be kept") == 1
    assert "persistent compilation cache entry" not in result.stderr


COMMAND = """
import gc, signal, time
from jaxattn import cli
from jaxattn.utils.terminal import hide_orbax_tracebacks

signal.signal(signal.SIGINT, signal.default_int_handler)

def fail_in_the_collector(error):
    gc.callbacks.append(lambda *_: (gc.callbacks.clear(), error()))
    gc.collect()

def press():
    signal.raise_signal(signal.SIGINT)

def throw(error):
    raise error

def command(argv):
    hide_orbax_tracebacks()
{}

cli.run_command = command
cli.main([])
"""


def run_command(*lines):
    program = COMMAND.format("\n".join(f"    {line}" for line in lines))
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


LANDINGS = {
    "collector": ("fail_in_the_collector(press)", "time.sleep(60)"),
    "bare except": ("try: press()", "except: pass", "time.sleep(60)"),
    "another error": ("try: press()", "except: raise cli.InputError('damaged') from None"),
    "import": ("import extension", "time.sleep(60)"),
    "plugin": ("import jax", "jax.devices()", "time.sleep(60)"),
}


@pytest.mark.parametrize("place", LANDINGS)
def test_ctrl_c_ends_a_command_wherever_it_lands(place, tmp_path, monkeypatch):
    (tmp_path / "extension.py").write_text("import os, __main__\ntry: __main__.press()\nexcept: os._exit(1)")
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/pressing.py").write_text("from __main__ import press as initialize")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    result = run_command(*LANDINGS[place])
    assert (result.returncode, result.stderr.splitlines()[-1]) == (130, "Interrupted.")
    assert "KeyboardInterrupt" not in result.stderr or place == "collector"  # which Python reports


@pytest.mark.parametrize(("tidying", "out"), [("time.sleep(0.5)", "tidy\n"), ("press()", "")])
def test_only_a_second_ctrl_c_cuts_the_tidying_short(tidying, out):
    result = run_command("try: press()", f"finally: {tidying}; print('tidy')")
    assert (result.returncode, result.stdout) == (130, out)


@pytest.mark.parametrize(("message", "shown"), [("Event loop is closed", False), ("something else", True)])
def test_of_dropped_errors_only_orbaxs_late_reads_are_hidden(message, shown):
    result = run_command(f"fail_in_the_collector(lambda: throw(RuntimeError({message!r})))")
    assert (result.returncode, message in result.stderr) == (0, shown)
