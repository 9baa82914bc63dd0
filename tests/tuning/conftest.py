import shutil

import jax
import pytest

from tests.tuning.common import LESSONS, SAMPLES, write_rows


@pytest.fixture(autouse=True)
def _among_the_samples(tmp_path, monkeypatch):
    """The sample adapters name their bases by relative paths."""
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "work"))
    write_rows("lessons.jsonl", LESSONS)
    enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)  # a command would turn it on for all later tests
    yield
    jax.config.update("jax_enable_compilation_cache", enabled)
