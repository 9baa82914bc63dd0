"""Fine-tuning may extend the context of a model with RoPE."""

import pytest

from jaxattn.errors import InputError
from jaxattn_train.command import parse_arguments
from jaxattn_train.job import prepare
from tests.train.jobs import job_of, write_model
from tests.train.tiny import as_users_run_it

SOURCES = {
    "rope": {"position_encoding": "rope", "rope_theta": 500.0},
    "llama3": {"position_encoding": "rope", "rope_scaling": "llama3", "rope_factor": 4},
    "learned": {},
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {name: write_model(folder / name, **fields) for name, fields in SOURCES.items()}


@pytest.fixture
def tune(run, sources):
    run.text.write_text("abc" * 1000)
    run.config.write_text("data_parallel = 1")
    return lambda source, flags: job_of(
        run, "--init-from", sources[source], "--data", run.text, *flags.split()
    )


@pytest.mark.parametrize(
    ("source", "flags", "changes"),
    [
        ("rope", "--model.rope-scaling linear", {"rope_scaling": "linear"}),
        (
            "rope",
            "--model.rope-scaling linear --model.rope-factor 4",
            {"rope_scaling": "linear", "rope_factor": 4, "context_length": 32},
        ),
        (
            "rope",
            "--model.rope-scaling llama3 --model.context-length 16",
            {"rope_scaling": "llama3", "rope_factor": 2, "context_length": 16, "rope_original_context": 8},
        ),
        (
            "rope",
            "--model.rope-theta 1e5 --model.context-length 2048",
            {"rope_theta": 1e5, "context_length": 2048},
        ),
        ("llama3", "--model.context-length 16", {"rope_factor": 8, "context_length": 16}),
        ("llama3", "--model.rope-factor 8", {"rope_factor": 8, "context_length": 16}),
        ("rope", "--model.context-length 4 --model.num-heads 5", {}),
    ],
)
def test_the_context_and_its_scaling_follow_the_flags(tune, source, flags, changes):
    job = tune(source, flags)
    assert job.learner.model.config.to_dict() == tune(source, "").learner.model.config.to_dict() | changes
    assert job.batches.length == changes.get("context_length", 8)


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("learned", "--model.context-length 16", "learned table of 8 positions"),
        ("learned", "--model.rope-scaling linear", "no RoPE"),
        ("llama3", "--model.rope-scaling linear", "trained with rope_scaling 'llama3'"),
        ("rope", "--model.rope-factor 2", "needs a rope_scaling"),
        ("rope", "--model.rope-scaling ntk", "one of none, linear, llama3, yarn"),
        ("rope", "--model.rope-thetta 9", "Did you mean 'rope_theta'"),
    ],
)
def test_what_the_source_cannot_take_is_refused(tune, source, flags, message):
    with pytest.raises(InputError, match=message):
        tune(source, flags)


def test_a_preset_does_not_lend_its_own_models_rope(run, sources):
    run.text.write_text("abc" * 100)
    words = ["llama-1b", "--init-from", sources["rope"], "--data", run.text, "--out", run.folder]
    words += ["--sequence-length", 8]
    with as_users_run_it():
        shape = prepare(parse_arguments(list(map(str, words)))).learner.model.config
    assert (shape.context_length, shape.rope_theta, shape.rope_scaling) == (8, 500, "none")
