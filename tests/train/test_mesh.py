"""Which mesh a run gets, and whole runs on meshes."""

import re

import jax
import numpy as np
import pytest

import jaxattn
from jaxattn.errors import InputError
from jaxattn_train.command import parse_arguments
from jaxattn_train.data.corpus import Corpus
from jaxattn_train.data.documents import Packing
from jaxattn_train.distributed.mesh import choose_mesh
from tests.train.jobs import held_out_batches, text_batches
from tests.train.tiny import TinyRun, as_users_run_it


def mesh_for(flags, devices):
    """The default preset: 8 sequences of 64 tokens, and 4 heads."""
    config = parse_arguments(flags.split())
    mesh = choose_mesh(config, jax.devices("cpu")[:devices], length=config.sequence_length or 64, heads=4)
    return mesh.devices.shape


def test_the_default_preset_fits_any_number_of_devices():
    assert [mesh_for("", devices) for devices in range(1, 9)] == [(n, 1) for n in (1, 2, 2, 4, 4, 4, 4, 8)]


def test_the_data_axis_takes_the_devices_that_the_context_axis_leaves():
    assert mesh_for("--context-parallel 2", 8) == (4, 2)
    assert mesh_for("--context-parallel 2 --data-parallel 1", 3) == (1, 2)


@pytest.mark.parametrize(
    ("flags", "devices", "message"),
    [
        ("--context-parallel 2", 1, "is 2, and this run has 1 device,.*--context-parallel 1."),
        ("--context-parallel 3", 8, "is 3, and this run has 8 devices.*--context-parallel 2 or 4."),
        ("--context-parallel 4 --data-parallel 4", 8, "takes 16 devices.*has 8.*--data-parallel 2."),
        ("--context-parallel 2", 6, "batch_size 8 .* 3 devices.*--batch-size 6 or 9, or --data-parallel 2"),
        ("--fsdp --accumulation-steps 4", 4, "8, in 4 parts,.* 4 devices.*--batch-size 16, or"),
        ("--context-parallel 4 --sequence-length 60", 8, "8 equal.*is 60.*length 56 or 64, .*parallel 2."),
        ("--tensor-parallel 2", 1, "tensor_parallel is 2, and this run has 1 device,.*--tensor-parallel 1."),
        ("--tensor-parallel 4", 6, "is 4, and this run has 6 devices.*--tensor-parallel 3 or 6."),
        ("--tensor-parallel 4 --context-parallel 4", 8, "8 devices in 2 groups of 4.*--context-parallel 2."),
        ("--tensor-parallel 2 --data-parallel 8", 8, r"x 2 \(tensor\) takes 16 .*--data-parallel 4."),
        ("--tensor-parallel 2 --context-parallel 4 --context-strategy ulysses", 8, "2 heads over 4"),
        ("--context-parallel 8 --context-strategy ulysses", 8, "4 heads over 8.*--context-parallel 4."),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_with_the_nearest_that_would(flags, devices, message):
    with pytest.raises(InputError, match=message):
        mesh_for(flags, devices)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--context-parallel 8", "--sequence-length 16, or --context-parallel 4"),
        ("--tensor-parallel 4", "model's 2 query heads. These would fit: 1, 2."),
        ("--pack-documents", "Give its id with --end-of-document"),
        ("--pack-documents --end-of-document 256", "ids end at 255"),
        ("--end-of-document 256", "ids end at 255"),
    ],
)
def test_the_command_refuses_before_anything_is_written(run, flags, message):
    assert message in run.refusal(*flags.split())
    assert not run.folder.exists()


def test_processes_read_their_own_rows_of_the_same_batches():
    shards, halves = [np.arange(41) % 7], (slice(0, 2), slice(2, 4))
    training = text_batches(shards, batch_size=4, length=8, seed=0, packing=Packing(3))

    def batches(rows):
        held_out = held_out_batches(
            shards, batch_size=4, length=8, max_tokens=99, rows=rows, packing=Packing(3)
        )
        return [training.at(1, rows), *held_out]

    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *map(batches, halves))
    jax.tree.map(np.testing.assert_array_equal, joined, batches(slice(None)))
    corpus = Corpus([np.array([1, 9, 2, 3])], [np.array([5])], None)
    assert [corpus.scan(part, 2)[0] for part in range(2)] == [9, 5]


@pytest.mark.slow
def test_a_run_moves_from_mesh_to_mesh_and_follows_the_one_device_run(tmp_path_factory):
    flags = ("--pack-documents", "--end-of-document", ord("."))
    moving, still = (TinyRun(tmp_path_factory.mktemp("mesh"), *flags) for _ in range(2))
    still.train("--steps", 6, "--eval-every", 2)
    out = moving.train("--steps", 2, "--data-parallel", 2, "--context-parallel", 2, "--fsdp").out
    assert re.search(r"mesh +4 of 8 devices: 2 \(data\) x 2 \(context\), ring .* sharded", out)
    with as_users_run_it():
        assert jaxattn.load(moving.folder).config.width == 16
    assert "Resuming from step 2" in moving.train("--steps", 4, "--data-parallel", 2, "--fsdp").out
    assert "Resuming from step 4" in moving.train("--steps", 6).out
    for moved, wanted in zip(moving.rows(), still.rows(), strict=True):
        assert moved == pytest.approx(wanted, rel=1e-4)
