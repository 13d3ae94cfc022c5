"""Key derivation, and counter-based random indices.

Indices are integer hashes of a key and a counter. They need no storage and no sort, can start at any step, and are
identical on every device and JAX version.
"""

import enum
import math
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from sgdjax.base.pytrees import is_key

_u32 = np.uint32
_GOLDEN_RATIO = _u32(0x9E3779B9)
# In each half round of `permute`, two positions lie in the same grid row or column, and so keep their distance, with
# probability 1/sqrt(n). A permutation therefore takes one extra round for each threshold that exceeds n.
_MIN_ROUNDS = 3
_EXTRA_ROUND_THRESHOLDS = np.array([math.ceil(2 ** (32 / rounds)) for rounds in range(2, 32)], np.int32)


class KeyUse(enum.IntEnum):
    """Values exceed any step number, because `Draws` folds the step into the same key."""

    ROUNDING = 2**32 - 1
    LOSS = 2**32 - 2
    METHOD = 2**32 - 3
    SAMPLER_STEP = 2**32 - 4
    SAMPLER_EPOCH = 2**32 - 5
    STOP = 2**32 - 6


def get_key_data(key: Any) -> Any:
    """Returns the two uint32 words of a typed or legacy threefry key."""
    if is_key(key):
        if str(jax.random.key_impl(key)) != "threefry2x32":
            raise ValueError(
                f"key is of type {jax.random.key_impl(key)}, whose draws change under vmap. "
                "Use jax.random.key(seed, impl='threefry2x32')."
            )
        key = jax.random.key_data(key)
    if getattr(key, "dtype", None) != np.uint32 or key.shape[-1:] != (2,):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.")
    if key.ndim != 1:
        raise ValueError(f"key holds {key.size // 2} keys. Pass one, and use sgdjax.sweep or jax.vmap for many.")
    return key


def wrap_key(words: chex.Array) -> chex.PRNGKey:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def derive_key(words: chex.Array, use: KeyUse, count: ArrayLike) -> chex.PRNGKey:
    """Returns the key of step or epoch `count`, independent of the keys of any other `use`."""
    return jax.random.fold_in(jax.random.fold_in(wrap_key(words), np.uint32(use)), count)


KEY_SHAPE = jax.eval_shape(wrap_key, jax.ShapeDtypeStruct((2,), jnp.uint32))


def to_uint32(n: chex.Numeric) -> chex.Array:
    """Converts a count, which is traced if the dataset is padded."""
    return _u32(n) if isinstance(n, int) else jnp.asarray(n, _u32)


def _mix_bits(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which every input bit affects every output bit."""
    x = (x ^ (x >> 16)) * _u32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * _u32(0xC2B2AE35)
    return x ^ (x >> 16)


def hash_seeds(key: jax.Array, counter: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns two words that depend on all 64 bits of `key` and on `counter`."""
    inner = _mix_bits(key[1] + _mix_bits(key[0] + _GOLDEN_RATIO))
    first = _mix_bits(inner + _mix_bits(counter + _GOLDEN_RATIO))
    return first, _mix_bits(first ^ key[0]) + counter


def random_bits(seeds: tuple[jax.Array, jax.Array], x: jax.Array) -> jax.Array:
    """Returns 32 pseudorandom bits for each counter in `x`."""
    return _mix_bits((x + seeds[0]) * _GOLDEN_RATIO ^ seeds[1])


def _multiply_high(x: jax.Array, n: chex.Numeric) -> jax.Array:
    """Computes floor(x n / 2^32) without 64-bit integers."""
    low = x & _u32(0xFFFF)
    high = x >> 16
    n_low = to_uint32(n) & _u32(0xFFFF)
    n_high = to_uint32(n) >> _u32(16)
    middle = high * n_low + ((low * n_low) >> 16)
    return high * n_high + (middle >> 16) + (((middle & _u32(0xFFFF)) + low * n_high) >> 16)


def draw_uniform(seeds: tuple[jax.Array, jax.Array], slot: jax.Array, n: chex.Numeric) -> jax.Array:
    """Returns floor(u n) for a uniform 64-bit fraction u. A 32-bit fraction would be biased for large n."""
    upper = random_bits(seeds, 2 * slot)
    lower = random_bits(seeds, 2 * slot + 1)
    fraction = upper * to_uint32(n)
    return _multiply_high(upper, n) + (fraction + _multiply_high(lower, n) < fraction).astype(_u32)


def permute(seeds: tuple[jax.Array, jax.Array], position: jax.Array, n: chex.Numeric) -> jax.Array:
    """Applies a keyed bijection of 0..n-1 to `position`.

    The positions form a grid whose last row may be incomplete. Each round rotates every row, then every column, by a
    hash of its index. This is a Feistel network whose intermediate values stay in range.
    """
    column_bits = to_uint32(
        max(1, n.bit_length() // 2) if isinstance(n, int) else jnp.maximum(1, (32 - lax.clz(n)) // 2)
    )
    width = _u32(1) << column_bits
    full_row_count = to_uint32(n) >> column_bits
    last_row_length = to_uint32(n) & (width - _u32(1))

    def rotate(x: jax.Array, length: jax.Array, counter: jax.Array) -> jax.Array:
        x = x + (((random_bits(seeds, counter) >> 16) * length) >> 16)
        return lax.min(x, x - length)  # x mod length: the unsigned x - length wraps around if x < length

    def apply_round(round_index: jax.Array, position: jax.Array) -> jax.Array:
        row = position >> column_bits
        column = position & (width - 1)
        salt = jnp.asarray(round_index).astype(_u32) << 17
        column = rotate(column, jnp.where(row < full_row_count, width, last_row_length), row + salt)
        row = rotate(row, full_row_count + (column < last_row_length).astype(_u32), column + salt + _u32(1 << 16))
        return (row << column_bits) + column

    round_count = _MIN_ROUNDS + (n < _EXTRA_ROUND_THRESHOLDS).sum(dtype=np.int32)
    return lax.fori_loop(np.int32(0), round_count, apply_round, position)
