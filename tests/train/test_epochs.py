"""An epoch holds every target once, in an order that the seed and the step decide."""

import itertools
import random

import numpy as np
import pytest

from jaxattn_train.data.batches import IGNORED
from jaxattn_train.runs import lock, run_folder
from tests.train.jobs import job_of, text_batches


def sequences(batches, first_step=1):
    for step in itertools.count(first_step):
        tokens, targets, *_ = batches.at(step)
        counted = targets != IGNORED
        assert counted[:, 0].all()
        np.testing.assert_array_equal(tokens[counted] + 1, targets[counted])  # none crosses shards
        yield from (row[row != IGNORED].tolist() for row in targets)


def epoch(stream, count):
    rows = []
    while sum(map(len, rows)) < count:
        rows.append(next(stream))
    return rows


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_has_every_target_once(seed):
    draw = random.Random(seed)
    length, sizes = draw.randint(1, 9), [draw.randint(10, 60), *(draw.randint(1, 20) for _ in range(3))]
    shards = [100 * number + np.arange(size) for number, size in enumerate(sizes)]
    wanted = [token for shard in shards for token in shard[1:].tolist()]
    stream = sequences(text_batches(shards, batch_size=draw.randint(1, 7), length=length, seed=seed))
    for _ in range(4):
        assert sorted(itertools.chain(*epoch(stream, len(wanted)))) == wanted


def test_epochs_are_well_mixed_and_cut_at_other_places():
    stream = sequences(text_batches([np.arange(64_001)], batch_size=100, length=64, seed=0))
    starts = [np.array([row[0] for row in epoch(stream, 64_000)]) for _ in range(4)]
    assert len(starts[0]) == 1000
    assert len({int(np.median(x % 64)) for x in starts}) > 2
    for first, second in itertools.pairwise([np.arange(1000), *starts]):
        assert abs(np.corrcoef(first[:1000], second[:1000])[0, 1]) < 0.12
        assert abs(np.corrcoef(second[:-1], second[1:])[0, 1]) < 0.12


def test_a_trillion_tokens_are_shuffled_without_a_table():
    class Counting:
        def __len__(self):
            return 10**12

        def __getitem__(self, part):
            return np.arange(part.start, part.stop) // 1000

    tokens = text_batches([Counting()], batch_size=256, length=2, seed=0).at(2**31 - 1).tokens
    assert np.histogram(tokens[:, 0], bins=4, range=(0, 10**9))[0].min() > 40


def test_an_epoch_goes_on_where_it_was_when_the_batch_size_changes(finished):
    def rows(steps, *flags):
        job = job_of(finished, "--data", finished.text, *flags)
        return np.concatenate([job.training_batch(step).tokens for step in steps]).tolist()

    unchanged = rows([21, 22, 23])
    assert rows([21, 22], "--batch-size", 2) == unchanged[:4]
    job = job_of(finished, "--data", finished.text, "--batch-size", 2)
    description = run_folder.describe(job.config, job.learner.model.config, job.corpus)
    with lock.hold(finished.folder) as marker:
        run_folder.record(lock.Claim(finished.folder, marker), description, job.corpus, None, finished=False)
    (finished.folder / "checkpoints" / "21").mkdir()
    assert rows([22], "--batch-size", 2) == unchanged[2:4]
    assert rows([22], "--batch-size", 8) == unchanged[2:10]
