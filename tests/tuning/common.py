"""The sample models and adapters, and short runs on them."""

import json
from pathlib import Path

from jaxattn_train.command import parse_arguments
from jaxattn_train.job import prepare
from tests.train.tiny import as_users_run_it, command
from tests.tuning import styles

SAMPLES = Path(__file__).with_name("samples")
REFERENCES = json.loads((SAMPLES / "references.json").read_bytes())
FLAGS = f"""--out run --batch-size 2 --accumulation-steps 1 --data-parallel 1 --sequence-length 128
    --sample-tokens 0 --validation-fraction 0 --optimizer.learning-rate {styles.LEARNING_RATE}
    --optimizer.warmup-steps 0 --optimizer.final-fraction 1""".split()
LESSONS = [{"messages": messages} for messages in styles.LESSONS]


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def words(flags):
    """By default the sample Llama on the lessons."""
    flags = flags.split()
    source = [] if "--init-from" in flags else ["--init-from", "llama"]
    return [*source, *([] if "--data" in flags else ["--data", "lessons.jsonl"]), *FLAGS, *flags]


def job_of(flags=""):
    with as_users_run_it():
        return prepare(parse_arguments(words(flags)))


def succeed(*argv):
    result = command(*argv)
    assert result.status == 0, result.out + result.err
    return result.out


def train(flags):
    return succeed("train", *words(flags))


def refusal(flags):
    """The error's text, once it is seen that the run left nothing behind."""
    result = command("train", *words(flags))
    assert (result.status, Path("run").exists()) == (2, False), result.out + result.err
    return result.err
