import math
import re

import pytest

from jaxattn import GPTConfig
from jaxattn.errors import InputError
from jaxattn.model.weights import abstract_model, named_weights
from jaxattn_train.command import parse_arguments
from jaxattn_train.presets import presets


def test_flags_override_the_preset_wherever_it_stands():
    flags = "--steps 7 gpt2-xl --optimizer.beta2 0.9 --model.num-layers=2 --model.bias false --no-save"
    config = parse_arguments([*flags.split(), "--model.norm", "rms", "--model.dropout", ".5"])
    assert (config.steps, config.optimizer.beta2, config.save) == (7, 0.9, False)
    assert (config.batch_size, config.optimizer.learning_rate, config.out) == (8, 2e-4, "runs/gpt2-xl")
    model = GPTConfig.from_dict(config.model)
    assert (model.num_layers, model.bias, model.norm, model.dropout) == (2, False, "rms", 0.5)
    assert model.width == 1600


def test_a_right_argument_keeps_its_control_characters():
    assert parse_arguments(["--prompt", "a\r\x1b"]).prompt == "a\r\x1b"


@pytest.mark.parametrize("name", presets())
def test_every_preset_is_valid(name):
    config = parse_arguments([name, *["--init-from", "model"] * (name == "lora")])
    assert config.optimizer.warmup_steps < config.steps
    assert GPTConfig.from_dict(config.model).head_size in (32, 64)


@pytest.mark.parametrize(
    ("name", "published"),
    [("gpt2-124m", 124_439_808), ("gpt2-xl", 1_557_611_200), ("llama-1b", 1_235_814_400)],
)
def test_the_presets_have_the_published_size(name, published):
    shape = GPTConfig.from_dict(parse_arguments([name]).model)
    size = sum(math.prod(weight.shape) for weight in named_weights(abstract_model(shape)).values())
    assert size == published


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_toml_as_editors_save_it(tmp_path, encoding, newline):
    path = tmp_path / "my café.toml"
    path.write_text('prompt = "déjà"\n[optimizer]\nclip_norm = 2\n', encoding=encoding, newline=newline)
    config = parse_arguments([str(path)])
    assert (config.prompt, config.optimizer.clip_norm, config.out) == ("déjà", 2.0, "runs/my café")


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("stepz = 3", "'stepz' is an unknown key. Did you mean 'steps'?"),
        ("[optimizer]\nbeta3 = 0.5", "'optimizer.beta3' is an unknown key"),
        ("learning_rate = 0.1", "belongs under [optimizer]"),
        ("[optimizer]\nsteps = 3", "belongs at the top"),
        ("[model]\nsteps = 3", "'model.steps' is an unknown key. It belongs at the top"),
        ('steps = "3"', "steps is '3'; it must be a whole number"),
        ("steps = true", "steps is True; it must be a whole number"),
        ('dtype = "fp16"', "one of auto, float32, bfloat16, float16"),
        ("optimizer = 3", "optimizer is 3; it must be a [section]"),
        ("steps = ", "is not valid TOML"),
        ("seed = 1\nsteps =\xa03", r"Mend 'steps =\xa03'"),
        ("steps = 0", "steps is 0; it must be at least 1"),
        ("[optimizer]\nlearning_rate = nan", "optimizer.learning_rate is nan"),
        ("validation_fraction = 1", "below 1"),
        ('out = ""', "out is empty"),
        (r'out = "a\u0000"', "no path holds a NUL"),
        pytest.param("steps = " + "9" * 5000, "is not valid TOML", id="digits"),
        pytest.param("a = " + "[" * 100 + "]" * 100, "more than 100 levels", id="nested"),
        pytest.param("a = " + "[" * 100_000, "more than 100 levels", id="brackets"),
        pytest.param("a" + ".'b' . c" * 100_000 + " = 1", "more than 100 levels", id="dots"),
        pytest.param("#" * 2**20 + "\n", "over 1 MiB", id="size"),
        ("batch_size = 6\naccumulation_steps = 4", "6 does not split into 4"),
    ],
)
def test_a_bad_file_is_refused_with_the_key(tmp_path, toml, message):
    (path := tmp_path / "bad.toml").write_text(toml, encoding="utf-8")
    with pytest.raises(InputError, match=re.escape(message)):
        parse_arguments([str(path)])


@pytest.mark.parametrize(
    ("argv", "message"),
    [(["gpt2-124"], "Did you mean 'gpt2-124m'"), (["--model.bias", "--steps", "3"], "needs a value")],
)
def test_bad_arguments_are_refused(argv, message):
    with pytest.raises(InputError, match=message):
        parse_arguments(argv)


@pytest.mark.parametrize("value", ["9" * 5000, "[" * 2000], ids=["digits", "brackets"])
def test_a_model_flag_that_overwhelms_the_toml_reader_is_refused(value):
    with pytest.raises(InputError, match="must be a whole number"):
        GPTConfig.from_dict(parse_arguments(["--model.width", value]).model)


def test_a_text_given_as_the_config_points_to_data(run):
    with pytest.raises(InputError, match="pass it with --data"):
        parse_arguments([str(run.text)])
