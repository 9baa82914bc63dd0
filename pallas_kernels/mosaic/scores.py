"""The score transform between attention's two products: scale, soft cap, bias, masks and dropout.

`hopper` and `turing` share it in all their kernels. Rows are queries, or keys where it is `transposed`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import dropout, mods
from pallas_kernels.common.block_map import WORD, at_least_a_tile, mask_words
from pallas_kernels.common.contract import Inputs, Masks, Options
from pallas_kernels.common.masking import Band, Index
from pallas_kernels.mosaic import fragments
from pallas_kernels.mosaic import mods as mod_ops
from pallas_kernels.mosaic.fragments import LOG2E, along_rows, load_per_column
from pallas_kernels.mosaic.operands import PerPosition, Stacked, at_head, pad, static
from pallas_kernels.mosaic.refs import Ref


def forms_logits(options: Options, bias: object) -> bool:
    """Else the logits are a positive multiple of the scores, and the scale folds into the exponential."""
    return any(x is not None for x in (bias, options.soft_cap, options.mods.score)) or options.scale <= 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScoreMods:
    """What modifies scores, as a kernel operand. A broadcast axis of the bias or mask is one tile long."""

    per_row: Stacked
    per_column: Stacked
    bias: Any  # [batch or 1, heads or 1, rows, columns], or None
    mask: Any  # uint32 [batch or 1, heads or 1, columns / 32, rows], or None
    tables: dict[str, Any]  # of `options.mods`: int32 [batch or 1, heads or 1, entries]; also its scalars
    options: Options = static()  # noqa: RUF009
    tile: tuple[int, int] = static()
    transposed: bool = static()

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        masks: Masks,
        options: Options,
        tile: tuple[int, int],
        per_query: PerPosition | None = None,
        *,
        transposed: bool = False,
    ) -> Self:
        """`per_query` adds numbers for `ScoreTile.per_query`, such as lse and delta."""
        per_row, per_column = dict(per_query or {}), {}
        if masks.query_segments is not None and masks.key_segments is not None:
            per_row["segment"], per_column["segment"] = (
                masks.query_segments[:, None],
                masks.key_segments[:, None],
            )
        if masks.dropout_seeds is not None:
            lengths = inputs.query.shape[1], inputs.key.shape[1]
            per_row["dropout"], per_column["dropout"] = dropout.words(masks.dropout_seeds, *lengths)
        query_tile, key_tile = tile[::-1] if transposed else tile
        by_head = {name: x for name, x in mods.named(masks.mods, "query").items() if x.shape[2] == 1}
        by_position = {name: x for name, x in (masks.mods or {}).items() if name not in by_head}
        per_row |= mods.in_whole_tiles(by_position, "query", inputs.query.shape[1], query_tile)
        per_column |= mods.in_whole_tiles(by_position, "key", inputs.key.shape[1], key_tile)
        tables = {
            name: lax.bitcast_convert_type(x, jnp.int32)
            for name, x in (mods.named(masks.mods, "table") | by_head).items()
        }
        bias, mask = inputs.bias, masks.dense
        if transposed:
            per_row, per_column = per_column, per_row
            bias, mask = jax.tree.map(lambda x: x.swapaxes(2, 3), (bias, mask))
        if bias is not None:
            rows, columns = cls.bias_multiples(tile, bias.dtype)
            bias = pad(pad(at_least_a_tile(bias, tile), 2, rows), 3, columns)
        if mask is not None:
            mask = pad(pad(mask_words(mask, tile), 2, tile[1] // WORD), 3, tile[0])
        stacked = Stacked.of(per_row, tile[0]), Stacked.of(per_column, tile[1])
        return cls(*stacked, bias, mask, tables, options, tile, transposed)

    @staticmethod
    def bias_multiples(tile: tuple[int, int], dtype: Any) -> tuple[int, int]:
        """What the bias's rows and columns are padded to."""
        return tile

    @property
    def log2_scale(self) -> float | None:
        """The factor from scores to logits in log2 units; None where the kernel forms the logits itself."""
        return None if forms_logits(self.options, self.bias) else self.options.scale * LOG2E


@dataclasses.dataclass
class ScoreTile:
    """A warpgroup's scores in one step. `corner` is their first row and column."""

    mods: ScoreMods
    band: Band
    head: tuple[Index, Index]  # with its batch row
    corner: tuple[Index, Index]
    shape: tuple[int, int]
    needs_mask: Index
    rows: dict[str, jax.Array]  # from `mods.per_row`
    columns: dict[str, Ref]
    mask: Ref | None  # this tile's part
    bias: Ref | None
    in_shared_memory: bool  # the mask and the bias

    def logits(self, scores: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """And their slope, unless it is 1. With a `log2_scale`, the scores stay as they are."""
        options, logits, slope = self.mods.options, scores, None
        if options.soft_cap is not None:
            squashed = fragments.tanh(scores * (options.scale / options.soft_cap))
            logits, slope = squashed * options.soft_cap, 1 - squashed * squashed
        elif self.mods.log2_scale is None:
            logits = scores * options.scale
        if options.mods.score is not None:
            logits, its_slope = self._evaluate([options.mods.score, options.mods.slope], logits)
            slope = slope if its_slope is None else its_slope if slope is None else its_slope * slope
        if self.bias is not None:
            bias = plgpu.load(self.bias, layout=fragments.TILE, optimized=self.in_shared_memory)
            logits += bias.astype(jnp.float32)
        return logits, slope

    def hide(self, x: jax.Array, fill: float = -math.inf) -> jax.Array:
        windowed, transposed = self.mods.options.left is not None, self.mods.transposed
        program = self.mods.options.mods
        # Queries past the end have an lse of +inf, which hides them from all but a NaN in the logits.
        after = not transposed or windowed or self.bias is not None or program.score is not None
        if not self.band.shows_all(self.mods.tile):
            x = fragments.hide(x, self.band, self.corner, fill, before=transposed or windowed, after=after)
        if "segment" in self.rows:
            x = jnp.where(lax.eq(*self._of_both("segment")), x, fill)
        if program.mask is not None:
            x = mod_ops.keep(self._evaluate([program.mask])[0], x, fill)
        return x if self.mask is None else fragments.hide_by_bits(x, self.mask, fill)

    def masked_logits(self, scores: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        logits, slope = self.logits(scores)
        return lax.cond(self.needs_mask, self.hide, lambda x: x, logits), slope

    def drop(self, *tiles: jax.Array) -> Sequence[jax.Array]:
        """Zeroes what dropout takes. The caller scales the rest up."""
        if "dropout" not in self.rows:
            return tiles
        kept = dropout.keeps(*self._of_both("dropout"), self.mods.options.dropout_rate)
        return [jnp.where(kept, x, 0.0) for x in tiles]

    def weights(self, logits: jax.Array) -> jax.Array:
        """P from the saved lse, which is in log2 units with a `log2_scale`."""
        if self.mods.log2_scale is not None:
            return jnp.exp2(logits * self.mods.log2_scale - self.per_query("lse"))
        shifted = (logits - self.per_query("lse")) * LOG2E
        has_remainder = "lse_remainder" in {*self.rows, *self.columns}
        return jnp.exp2(shifted - self.per_query("lse_remainder") if has_remainder else shifted)

    def d_logits(self, weights: jax.Array, kept_d_weights: jax.Array) -> jax.Array:
        """P (dP - delta)."""
        if rate := self.mods.options.dropout_rate:
            kept_d_weights *= 1 / (1 - rate)
        return weights * (kept_d_weights - self.per_query("delta"))

    def times_slope(self, x: jax.Array, slope: jax.Array | None) -> jax.Array:
        if slope is not None and self.mods.options.mods.slope is not None:  # it may be NaN where hidden
            return jnp.where(x == 0, 0.0, x * slope)
        return x if slope is None else x * slope

    def per_query(self, name: str) -> jax.Array:
        return self._spread(name, jnp.float32)

    def _spread(self, name: str, dtype: Any) -> jax.Array:
        """A number of each row or of each column, over the tile."""
        if dtype == "int32":  # Mosaic's bitcast would keep the words unsigned; a conversion does not
            return self._spread(name, jnp.uint32).astype(jnp.int32)
        if name in self.columns:
            return lax.bitcast_convert_type(load_per_column(self.columns[name], self.shape[0]), dtype)
        return along_rows(lax.bitcast_convert_type(self.rows[name], dtype), self.shape[1])

    def _evaluate(self, results: list[int | None], score: Any = None) -> list[Any]:
        def apply(op: mods.Op, *args: jax.Array) -> jax.Array:
            if op.name == "constant":
                return plgpu.layout_cast(jnp.full(self.shape, op.value, op.dtype), fragments.TILE)
            if op.name == "table":
                words = mod_ops.look_up(at_head(self.mods.tables[op.value], *self.head), *args)
                return lax.bitcast_convert_type(words, op.dtype)
            if op.name == "query" and op.value in self.mods.tables:
                word = jnp.full(self.shape, at_head(self.mods.tables[op.value], *self.head)[0])
                return lax.bitcast_convert_type(plgpu.layout_cast(word, fragments.TILE), op.dtype)
            if op.name in mods.LEAVES:
                return score if op.name == "score" else self._spread(op.value, op.dtype)
            return mod_ops.apply(op, *args)

        return self.mods.options.mods.evaluate(results, apply)

    def _of_both(self, name: str) -> tuple[jax.Array, jax.Array]:
        return along_rows(self.rows[name], self.shape[1]), load_per_column(self.columns[name], self.shape[0])
