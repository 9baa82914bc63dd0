"""The `jaxattn` command. A subcommand is imported only when it runs, so that `--help` is instant."""

import os
import sys
from importlib.metadata import EntryPoint, entry_points, version

from jaxattn.cli.interrupts import no_interrupt_lost
from jaxattn.errors import InputError
from jaxattn.utils.terminal import note

_GROUP = "jaxattn.commands"
_BUILT_IN = ("generate", "chat", "serve", "convert", "export", "doctor")
COMMANDS = {
    "train": "Train a GPT on text or token files",
    "plot": "Draw a run's loss, loss scale and throughput to a PNG",
    "generate": "Continue a text or answer a question with a model",
    "chat": "Talk with a chat model in the terminal",
    "serve": "Serve a model over OpenAI's API",
    "perplexity": "Measure a model's perplexity on text",
    "convert": "Convert a PyTorch checkpoint to a Flax one",
    "export": "Write a model as a Hugging Face safetensors folder",
    "doctor": "Show which kernels serve this machine, and check them on it",
}


def main(argv: list[str] | None = None) -> None:
    try:
        with no_interrupt_lost():
            run_command(sys.argv[1:] if argv is None else argv)
    except InputError as error:
        note(f"error: {error}")
        sys.exit(2)
    except BrokenPipeError:
        # The reader has gone, as after `| head`; Python would fail again flushing stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        note("Interrupted.")
        sys.exit(130)


def run_command(argv: list[str]) -> None:
    commands = _commands()
    if not argv or argv[0] in ("-h", "--help"):
        print(_help(commands))
    elif argv[0] == "--version":
        print(f"jaxattn {version('jaxattn')}")
    elif argv[0] in commands:
        _quiet_cuda_without_a_gpu()
        commands[argv[0]].load()(argv[1:])
    else:
        raise InputError(f"{argv[0]!r} is not a command. Choose one of: {', '.join(commands)}.")


def _quiet_cuda_without_a_gpu() -> None:
    """JAX's CUDA plugin logs a traceback when it finds no GPU or libraries, though the CPU then serves."""
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/nvidia0", "/dev/dxg"))):  # the last is WSL's
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")


def _commands() -> dict[str, EntryPoint]:
    built_in = [EntryPoint(name, f"{__name__}.{name}:main", _GROUP) for name in _BUILT_IN]
    found = {command.name: command for command in (*entry_points(group=_GROUP), *built_in)}
    return {name: found[name] for name in COMMANDS if name in found}


def _help(commands: dict[str, EntryPoint]) -> str:
    rows = "\n".join(f"  {name:<12}{COMMANDS[name]}" for name in commands)
    return (
        "usage: jaxattn [--help] [--version] COMMAND ...\n\n"
        f"commands:\n{rows}\n\n"
        "`jaxattn COMMAND --help` lists a command's options."
    )
