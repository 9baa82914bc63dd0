"""Runs the real Mosaic GPU kernels on the CPU. This is the only module that uses JAX's private API.

It adds what Mosaic's interpreter lacks: wgmma from registers, stores to an accumulator, prefetches,
dependent launches, stores to a cluster's other programs, TMA's reduce-add and turing's `copies.sync`.
Races around wgmma and the reduce-add go unseen; only a GPU settles those.
"""

import contextlib
import os
import threading
import time
import types
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
from jax._src import callback, effects
from jax._src.pallas.mosaic.interpret import thread_map
from jax._src.pallas.mosaic_gpu import core, primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks as callbacks
from jax._src.pallas.mosaic_gpu.interpret import jaxpr_interpret, shared_memory
from jax._src.state import AbstractRef
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Literal

from pallas_kernels.common.contract import Hardware
from tests.kernels import (
    attention_twins,
    copy_twins,
    decode_twins,
    quantized_twins,
    simt_emulator,
    turing_twins,
)

# Few multiprocessors, so that even small cases give each program several tiles.
HARDWARE = Hardware("cpu", "interpreted H100", (9, 0), multiprocessors=2)

Interpreter, Memory = jaxpr_interpret.JaxprInterpreter, shared_memory.GPUSharedMemory

# Here a kernel ends before the next starts, and there is no cache to warm.
_TIMING_ONLY = (
    primitives.async_prefetch_p,
    primitives.griddepcontrol_wait_p,
    primitives.griddepcontrol_launch_dependents_p,
)


@contextlib.contextmanager
def interpreted_hopper(*, detect_races=True):
    """Makes jaxattn take the CPU for an H100, and fails if a kernel raced."""
    with _interpreted(HARDWARE, detect_races):
        yield


@contextlib.contextmanager
def interpreted_turing(capability=(7, 5), *, detect_races=True):
    """The same for a T4, or for a newer card. Races show between warpgroups, not between the warps of one."""
    hardware = Hardware("cpu", "interpreted GPU", tuple(capability), multiprocessors=2)
    with _interpreted(hardware, detect_races):
        yield


@contextlib.contextmanager
def _interpreted(hardware, detect_races):
    params = plgpu.InterpretGPUParams(detect_races=detect_races)
    races = []
    clear = callbacks._clear_shared_memory

    def note_races_and_clear(*args, **kwargs):  # runs as each kernel ends
        races.append(detect_races and callbacks.get_races().races_found)
        return clear(*args, **kwargs)

    with (
        mock.patch("jaxattn.hardware.hardware_of", return_value=hardware),
        mock.patch("jaxattn.hardware._find", return_value=hardware),
        mock.patch.object(callbacks, "_clear_shared_memory", note_races_and_clear),
        mock.patch.object(callback, "io_callback_impl", _call_with_numpy),
        attention_twins.in_place(),
        copy_twins.in_place(),
        decode_twins.in_place(),
        quantized_twins.in_place(),
        simt_emulator.in_place(),
        turing_twins.in_place(),
        plgpu.force_gpu_interpret_mode(params),
    ):
        yield
        jax.effects_barrier()
    assert not any(races), "the interpreter found a race; the captured output says where"


def _call_with_numpy(*args, callback, stock=callback.io_callback_impl, **params):
    """Each access to memory is a callback, and putting its operands on a device takes a fifth of the time."""
    if getattr(callback.callback_func, "func", None) is thread_map._thread_map_callback:  # it runs JAX
        return stock(*args, callback=callback, **params)
    return jax.tree.map(np.asarray, callback(*map(np.array, args)))


def _place(interpreter, token):
    return {"token": token, "mesh_location": interpreter.mesh_location, "thread": interpreter.thread}


def _wgmma_from_registers(interpreter, eqn, token, values):
    token, request = callbacks.call_make_allocation_request_array(
        token=token,
        compute_unit=interpreter.thread,
        memory_space_id=shared_memory.get_memory_space_idx(core.MemorySpace.REGS),
        initial_ref_count=1,
    )
    token, key = callbacks.call_allocate_buffer(
        **_place(interpreter, token), allocation_request_as_array=request, value=values[1], source_info=None
    )
    token, _ = interpreter._interpret_wgmma_ref_p(eqn, token, lambda: [values[0], key, *values[2:]])
    place = _place(interpreter, token)
    return callbacks.call_deallocate_buffer(**place, allocation_key_as_array=key, source_info=None), []


def _store_accumulator(interpreter, eqn, token, values):
    def store(*, token, mesh_location, thread, key, value):  # registers are private, so nothing can race
        memory, key = callbacks._get_shared_memory(), callbacks.HostAllocationKey.from_array(key)
        memory.store_buffer_content(key, memory.access(key, ()), value, thread)
        return token

    place = _place(interpreter, token)
    token = callback.io_callback(store, callbacks.TOKEN_SHAPE_DTYPE, **place, key=values[0], value=values[1])
    return token, [values[1]] * len(eqn.outvars)


def _store_to_peer(interpreter, eqn, token, values):
    """A store and an arrival in another program of a cluster with one axis."""
    value, ref, barrier, peer, *leaves = values
    ref_tree, barrier_tree = eqn.params["ref_transforms_treedef"], eqn.params["barrier_transforms_treedef"]
    ref, transforms = jaxpr_interpret.resolve_ref(
        eqn.invars[1].aval, ref, ref_tree.unflatten(leaves[: ref_tree.num_leaves])
    )
    barrier = jaxpr_interpret._get_barrier_allocation_key_from_inval(
        barrier, barrier_tree, leaves[ref_tree.num_leaves :]
    )

    def store(*, token, mesh_location, thread, keys, peer, transforms, value):
        keys = [replace(callbacks.HostAllocationKey.from_array(key), block_id=int(peer)) for key in keys]
        while not all(key in callbacks._get_shared_memory().mem for key in keys):  # a card starts all at once
            time.sleep(0.001)
        callbacks._swap(token, mesh_location, thread, keys[0].as_np_array, transforms, value, None)
        return callbacks._barrier_arrive(token, mesh_location, thread, keys[1].as_np_array)

    operands = {"keys": (ref, barrier), "peer": peer, "transforms": transforms, "value": value}
    return callback.io_callback(
        store, callbacks.TOKEN_SHAPE_DTYPE, **_place(interpreter, token), **operands
    ), []


def _sync_program(interpreter, eqn, token, values):
    if (warpgroups := interpreter.num_threads_per_block) > 1:
        place = _place(interpreter, token)
        token = callbacks.call_named_barrier(**place, barrier_id=0, num_threads=128 * warpgroups, sync=True)
    return token, []


def _rule(eqn):
    if eqn.primitive is primitives.inline_mgpu_p and eqn.params["mgpu_fn"].__qualname__.startswith("sync."):
        return _sync_program
    if eqn.primitive is primitives.async_store_smem_p:
        return _store_to_peer
    if eqn.primitive is primitives.wgmma_ref_p and not isinstance(eqn.invars[1].aval, AbstractRef):
        return _wgmma_from_registers if jax.__version_info__ < (0, 12) else None
    if eqn.primitive is primitives.wgmma_accumulator_store_p:
        return _store_accumulator
    if eqn.primitive in _TIMING_ONLY:
        return lambda interpreter, eqn, token, values: (token, [])
    return None


def _interpret(self, jaxpr, token, *args, stock=Interpreter.interpret):
    if not any(map(_rule, jaxpr.eqns)):
        return stock(self, jaxpr, token, *args)
    env = jaxpr_interpret.interpret_utils.JaxprEnv(
        vars=[*jaxpr.constvars, *jaxpr.invars], values=args, sentinel_for_floating_point_values=None
    )
    for eqn in jaxpr.eqns:
        if rule := _rule(eqn):
            token, results = rule(self, eqn, token, env.read_many(eqn.invars))
        else:
            inputs = [var for var in eqn.invars if not isinstance(var, Literal)]
            alone = types.SimpleNamespace(constvars=[], invars=inputs, eqns=[eqn], outvars=eqn.outvars)
            token, results = stock(self, alone, token, *env.read_many(inputs))
        env.write_many(eqn.outvars, results)
    return token, env.read_many(jaxpr.outvars)


def _copy_to_global(*, reduction_op, stock=callbacks.copy_smem_to_gmem, lock=threading.Lock(), **copy):  # noqa: B008
    if reduction_op != "add":
        return stock(reduction_op=reduction_op, **copy)
    memory, thread = callbacks._get_shared_memory(), copy["thread"]

    def locate(side):
        key = callbacks.HostAllocationKey.from_array(copy[f"{side}_allocation_key_as_array"])
        transforms = getattr(callbacks, "_remove_noop_transforms", lambda x: x)(copy[f"{side}_transforms"])
        return key, memory.access(key, jax.tree.map(int, transforms))

    key, access = locate("dst")
    addend = memory.get_buffer_content(*locate("src"), thread)[0]
    inside = callbacks._clip_store_to_shape(access, addend, tuple(memory.buffer_shape_and_dtype(key).shape))
    if inside is not None:
        access, addend = inside
        with lock:
            total = memory.get_buffer_content(key, access, thread)[0] + addend
            memory.store_buffer_content(key, access, total, thread)
    return copy["token"]


def _deallocate_barrier(barrier, stock=shared_memory.Barrier.deallocate):
    try:
        stock(barrier)
    except ValueError as error:  # jax 0.11 wants a last phase awaited, which the hardware does not need
        if "had only" not in str(error):
            raise


def _start_kernel(*, stock=callbacks._initialize_shared_memory, **kernel):
    """A kernel that could take every thread of XLA's pool would hang now and then, so it always fails."""
    warpgroups = int(kernel["num_blocks_per_cluster"]) * int(kernel["num_threads_per_block"])
    waiting = int(kernel["num_gpus"]) * (warpgroups + 1)
    assert waiting < int(os.environ["PJRT_NPROC"]), f"{waiting} threads may wait at once: raise PJRT_NPROC"
    return stock(**kernel)


def _on_one_device_only(stock):
    """For what the interpreter does to all devices when one ends a program, while the others still run."""

    def guarded(memory):
        if memory.num_devices == 1 or not hasattr(memory, "pipelineable_async_tasks"):  # still being built
            stock(memory)
            if memory.num_devices > 1:  # jax 0.12 would take the next program's barriers for reused ones
                memory.reallocation_checker = mock.Mock()

    return guarded


Interpreter.interpret = _interpret
shared_memory._to_int = lambda x: x if isinstance(x, jax.core.Tracer) else int(x)  # also from NumPy
callbacks.copy_smem_to_gmem = _copy_to_global
callbacks._initialize_shared_memory = _start_kernel
shared_memory.Barrier.deallocate = _deallocate_barrier
for _name in ("assert_no_barriers_allocated", "reset_per_cluster_state"):
    setattr(Memory, _name, _on_one_device_only(getattr(Memory, _name)))
for _allowed in (effects.remat_allowed_effects, effects.custom_derivatives_allowed_effects):
    _allowed.add_type(callback.OrderedIOEffect)
