import jax
import pytest


@pytest.fixture(autouse=True)
def on_cpu():
    """The meshes here are of CPU devices, also on a host with a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(autouse=True)
def quick_compilation():
    """These programs are large and run once, so optimising their machine code would be most of the time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
