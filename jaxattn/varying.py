"""Operands that vary over different mesh axes, inside `shard_map`."""

import jax


def vary_together[T](operands: T) -> T:
    """Marks every array as varying over each manual axis that any of them varies over.

    A custom VJP gives no operand an implicit sum over such an axis. The transpose of this cast does.
    """
    axes = frozenset().union(*(_varying(x) for x in jax.tree.leaves(operands)))

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - _varying(x), key=str))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, operands)


def _varying(x: jax.Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying
