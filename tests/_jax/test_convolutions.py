"""The CPU rewrites of convolution and pooling match JAX's values and gradients, and use the NHWC layout."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from problems import KEY

import sgdjax
from sgdjax._jax.optimizations.convolutions import call_with_fast_layouts
from sgdjax._jax.optimizations.rewrites import optimize_loss
from sgdjax._jax.staging import stage

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the rewrites apply only to the CPU backend")


def compute_value_and_gradients(function, *inputs):
    return jax.value_and_grad(lambda x: jnp.sum(jnp.sin(function(*x))))(inputs)


def assert_rewrite_matches_jax(function, *inputs):
    def evaluate_rewritten(staged, *x):
        return call_with_fast_layouts(lambda s, *x: compute_value_and_gradients(optimize_loss(s), *x), staged, *x)

    expected = jax.jit(compute_value_and_gradients, static_argnums=0)(function, *inputs)
    chex.assert_trees_all_close(
        jax.jit(evaluate_rewritten)(stage(function, *inputs), *inputs), expected, rtol=1e-9, atol=1e-9
    )


@pytest.mark.parametrize("seed", range(14))
def test_rewritten_convolution_matches_jax(x64, seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 2
    group_count = int(rng.choice([1, 1, 2]))
    channel_count = int(rng.choice([1, 2, 17]))

    def draw_per_axis(*choices):
        return [int(n) for n in rng.choice(choices, rank)]

    sizes = dict(zip("WH", draw_per_axis(12, 13), strict=False), N=2, C=group_count * channel_count)
    window = dict(zip("WH", draw_per_axis(1, 2, 6), strict=False), I=channel_count, O=group_count * 3)
    layouts = ["".join(rng.permutation(list(names))) for names in (sizes, window, sizes)]
    options = dict(
        lhs_dilation=draw_per_axis(1, 1, 1, 2), rhs_dilation=draw_per_axis(1, 2), feature_group_count=group_count
    )
    strides = draw_per_axis(1, 1, 1, 3)
    padding = list(zip(draw_per_axis(-1, 0, 2), draw_per_axis(0, 1), strict=True))

    def apply_convolution(x, w):
        return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=tuple(layouts), **options)

    assert_rewrite_matches_jax(
        apply_convolution, *(rng.normal(size=[s[a] for a in n]) for s, n in zip((sizes, window), layouts, strict=False))
    )


@pytest.mark.parametrize(("init_value", "reducer"), [(-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add)])
def test_rewritten_pooling_matches_jax_with_ties(x64, init_value, reducer):
    def apply_pooling(x):
        return lax.reduce_window(x, init_value, reducer, (1, 3, 2), (1, 2, 1), "SAME")

    x = np.random.default_rng(0).integers(0, 3, (2, 7, 6)).astype(float)
    assert_rewrite_matches_jax(apply_pooling, x)


@pytest.mark.usual_compiler
@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap], ids=["single", "vmap"])
def test_every_convolution_of_a_run_has_the_fast_layout(transform):
    def compute_loss(w, x):
        hidden = lax.conv(jnp.tanh(lax.conv(x[None], w[0], (1, 1), "SAME")), w[1], (1, 1), "SAME")
        return jnp.mean(hidden**2)

    def run_minimize(scale):
        start = [scale * np.ones((8, 8, 3, 3), np.float32)] * 2
        return sgdjax.minimize(
            compute_loss, start, np.ones((8, 8, 5, 5)), sgdjax.SGD(0.1), key=KEY, steps=3, batch_size=4
        ).params

    program = jax.jit(transform(run_minimize)).lower(np.ones(2 if transform is jax.vmap else (), np.float32)).as_text()
    layouts = re.findall(r"stablehlo.convolution.*dim_numbers = (.*?), window.*feature_group_count = (\d+)", program)
    assert len(layouts) >= 5
    assert set(layouts) == {("[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]", "1")}
