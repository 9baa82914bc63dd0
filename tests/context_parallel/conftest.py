import jax
import pytest


@pytest.fixture(autouse=True)
def on_cpu():
    """The meshes here are of CPU devices, also on a host with a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
