"""Settings for every test: several CPU devices, strict promotion and exact float32 products."""

import gc
import os
import re
import signal
import sys
from pathlib import Path
from unittest import mock

sys.path.append(os.path.join(sys.prefix, "cuda-plugin"))  # see .ci/cuda-plugin
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")  # test workers share one GPU
# An interpreted warpgroup may wait at a barrier on a thread of XLA's pool. With too few, all wait forever.
os.environ.setdefault("PJRT_NPROC", "32")
# Tuning each test's products on a GPU would take far longer than running them.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")
# On the CPU the same holds for the MLIR emitters and LLVM's optimiser. XLA's own passes still run.
os.environ["XLA_FLAGS"] += " --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
if not os.path.exists("/dev/nvidiactl"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ["XLA_FLAGS"] += " --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    # The interpreter's threads take turns, which is a quarter faster if they do not move between cores.
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % workers :: workers] or cores)

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    """The commands keep compiled programs and token files in the user's cache, which tests leave alone."""
    cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    models = os.environ.get("HF_HOME", os.path.join(cache, "huggingface"))  # these would move with it
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")), HF_HOME=models):
        yield


@pytest.fixture(scope="module", autouse=True)
def _within_the_limit_on_mappings():
    """Each compiled program maps memory, and past Linux's 65,530 mappings XLA crashes."""
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def ctrl_c():
    """Presses it, also where the tests run in the background and would ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


@pytest.hookimpl(tryfirst=True)  # before -m
def pytest_collection_modifyitems(items):
    """Of a slow kernel test's cases, CI runs the first on each family. The others are exhaustive."""
    seen = set()
    for item in items:
        test, _, case = item.nodeid.partition("[")
        is_slow = item.get_closest_marker("slow") and not any(
            map(item.get_closest_marker, ("gpu", "exhaustive"))
        )
        if is_slow and test.startswith(("tests/kernels/", "tests/context_parallel/")):
            if (kind := (test, *re.findall("hopper|turing|triton|xla", case))) in seen:
                item.add_marker("exhaustive")
            seen.add(kind)


def pytest_collection_finish():
    """JAX makes many small objects and keeps most, so collecting as usual takes a tenth of the time."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU")
