"""The launch of a kernel that places its own barriers."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu


def launch(
    body: Callable[..., None],
    out_type: Any,
    shared: Any,
    programs: int,
    warpgroups: int,
    cluster: int = 1,
    *,
    name: str | None = None,
) -> Any:
    """Its `body` takes the operands, the outputs and `shared`, and gives the default `name`."""
    clusters: Any = {"cluster": (cluster,), "cluster_names": ("member",)} if cluster > 1 else {}
    kernel = plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=[shared],
        grid=(programs,),
        grid_names=("program",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=True,  # every hand-over has its own barrier
            reduction_scratch_bytes=0,
        ),
        **clusters,
    )

    def run(*operands: Any) -> Any:
        leaves, tree = jax.tree.flatten(operands)
        arrays = {i: x for i, x in enumerate(leaves) if not isinstance(jax.typeof(x), jax.ref.AbstractRef)}
        if len(arrays) == len(leaves):
            return kernel(*operands)
        # XLA would fuse slices into the call, and give two refs that start out equal one buffer.
        arrays = lax.optimization_barrier(arrays)
        return kernel(*jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(leaves)]))

    return run
