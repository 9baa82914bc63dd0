"""Random layers for the persistent kernel, and what they give in float64."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from pallas_kernels.matmul.quantized import Quantized
from pallas_kernels.persistent import Layer, Linear, Setting, Token
from tests.kernels.quantized_twins import random_matrix

EPS = 0.25  # large enough to show


@dataclasses.dataclass(frozen=True)
class Case:
    width: int = 128
    inner: int = 128
    heads: int = 2
    kv_heads: int = 1
    size: int = 64
    length: int = 5
    windows: tuple = (None,)  # one for each layer
    dtype: type = jnp.bfloat16
    formats: tuple = (None,) * 4  # of each matrix: None, or a kind and `random_matrix`'s options
    page_size: int | None = None
    gated: bool = True
    rope: bool = True
    biases: bool = False
    head_norms: bool = False

    def operands(self, hardware):
        """Every slot that the token must not read is NaN."""
        rng, attended = np.random.default_rng(0), self.heads * self.size

        def normal(*shape, scale=1.0, mean=0.0, dtype=self.dtype):
            return (mean + scale * rng.standard_normal(shape, np.float32)).astype(dtype)

        def gain(size):
            return normal(
                size, scale=0.25, mean=1, dtype=np.float32 if self.dtype == jnp.float16 else self.dtype
            )

        def linear(form, *shape):
            matrix = normal(*shape, scale=shape[1] ** -0.5) if form is None else None
            if form is not None:
                matrix = random_matrix(form[0], shape, seed=rng.integers(99), **form[1])
            return Linear(matrix, normal(shape[0], scale=0.25) if self.biases else None)

        def layer(window):
            size = self.page_size or self.length + 3
            count = -(-self.length // size) + 2 if self.page_size else 1
            table = rng.permutation(count).astype(np.int32)
            old = np.arange(max(self.length - (window or self.length), 0), self.length - 1)
            keys, values = np.full((2, count, size, self.kv_heads, self.size), np.nan, self.dtype)
            for cache in (keys, values):
                cache[table[old // size], old % size] = normal(len(old), self.kv_heads, self.size)
            shapes = [(attended + 2 * self.kv_heads * self.size, self.width), (self.width, attended)]
            shapes += [(self.inner * (1 + self.gated), self.width), (self.width, self.inner)]
            qkv, output, up, down = (linear(x, *shape) for x, shape in zip(self.formats, shapes, strict=True))
            head_gains = (gain(self.size), gain(self.size)) if self.head_norms else None
            cache = keys, values, table[None] if self.page_size else None
            return Layer(gain(self.width), qkv, head_gains, output, gain(self.width), up, down, *cache)

        angles = normal(self.size // 2, dtype=np.float32)
        token = Token(np.array([self.length], np.int32), (np.cos(angles), np.sin(angles)) * self.rope)
        scales = tuple(2 / (1 + i % 2) / self.size**0.5 for i in range(len(self.windows)))
        setting = Setting(hardware, EPS, "silu", scales, self.windows)
        return normal(self.width, dtype=np.float32), token, list(map(layer, self.windows)), setting


def wide(x):
    return np.asarray(x.dequantize(np.float32) if isinstance(x, Quantized) else x).astype(np.float64)


def reference(stream, token, layers, setting):
    """The stream and the caches."""

    def norm(x, gain):
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + setting.eps) * wide(gain)

    def product(linear, x):
        return wide(linear.matrix) @ x + (0 if linear.bias is None else wide(linear.bias))

    def rotate(x):
        (a, b), (cos, sin) = np.split(x, 2, -1), token.rotation or (1, 0)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    stream, caches, [length] = wide(stream), [], token.length
    for layer, scale, window in zip(layers, setting.scales, setting.windows, strict=True):
        _, page_size, kv_heads, size = layer.keys.shape
        heads = product(layer.qkv, norm(stream, layer.attention_gain)).reshape(-1, size)
        query, key, value = np.split(heads, [-2 * kv_heads, -kv_heads])
        if layer.head_gains:
            query, key = map(norm, (query, key), layer.head_gains)
        seen = np.arange(max(length - (window or length), 0), length)
        pages = seen * 0 if layer.page_table is None else layer.page_table[0, seen // page_size]
        keys, values, slots = wide(layer.keys), wide(layer.values), seen % page_size
        keys[pages[-1], slots[-1]], values[pages[-1], slots[-1]] = rotate(key), value
        scores = np.einsum("hgd,khd->hgk", rotate(query).reshape(kv_heads, -1, size), keys[pages, slots])
        weights = np.exp(scale * (scores - scores.max(-1, keepdims=True)))
        out = np.einsum("hgk,khd->hgd", weights / weights.sum(-1, keepdims=True), values[pages, slots])
        stream = stream + product(layer.output, out.ravel())
        up, inner = product(layer.up, norm(stream, layer.mlp_gain)), layer.down.matrix.shape[1]
        gate = up[:inner] / (1 + np.exp(-up[:inner]))
        stream = stream + product(layer.down, gate * up[inner:] if len(up) > inner else gate)
        caches.append((keys, values))
    return stream, caches


def check(found, expected, dtype):
    """A layer rounds about six vectors, each by a third of `eps` or so, and the softmax magnifies two."""
    bound = 2 * float(jnp.finfo(dtype).eps)
    assert np.linalg.norm(found[0] - expected[0]) <= bound * np.linalg.norm(expected[0])
    for cache, exact in zip(sum(map(tuple, found[1]), ()), sum(expected[1], ()), strict=True):
        np.testing.assert_allclose(wide(cache), exact, atol=4 * bound, rtol=bound)
