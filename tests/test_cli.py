import subprocess
import sys
from importlib.metadata import version

import pytest

from jaxattn import cli
from jaxattn.cli.terminal import printable


def jaxattn(*argv, cwd=None):
    """Run the command in a new process, which lists its imports on stderr."""
    command = [sys.executable, "-X", "importtime", "-m", "jaxattn", *argv]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False)


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["--help"], "train "),
        (["--version"], f"jaxattn {version('jaxattn')}"),
        (["train", "--help"], "--optimizer.learning-rate"),
    ],
)
def test_help_and_version_import_no_jax_nor_the_users_train_py(tmp_path, argv, expected):
    (tmp_path / "train.py").write_text("raise SystemExit(9)")
    result = jaxattn(*argv, cwd=tmp_path)
    assert result.returncode == 0
    assert expected in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "jaxattn.cli" in imported
    assert "jax" not in imported


def test_every_listed_command_has_a_summary_and_its_own_help(capsys):
    cli.main([])
    listing = capsys.readouterr().out.partition("commands:\n")[2].partition("\n\n")[0]
    summaries = dict(line.split(maxsplit=1) for line in listing.splitlines())
    assert "train" in summaries
    for name in summaries:
        result = jaxattn(name, "--help")
        assert result.returncode == 0
        assert f"jaxattn {name}" in result.stdout


@pytest.mark.parametrize(
    ("argv", "message"), [(["trian"], "'trian' is not a command"), (["train", "--steps", "0"], "steps is 0")]
)
def test_bad_input_exits_2_without_a_traceback(argv, message):
    result = jaxattn(*argv)
    assert result.returncode == 2
    assert f"error: {message}" in result.stderr
    assert "Traceback" not in result.stderr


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
