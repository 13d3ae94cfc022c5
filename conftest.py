"""What all tests and docstring examples share."""

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
import pytest

import sgdjax
import sgdjax.estimators

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    """Names that docstring examples use without importing them."""
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, optax=optax, sgdjax=sgdjax)


@pytest.fixture(autouse=True, scope="module")
def _free_programs():
    """Each compiled program holds hundreds of memory maps, and Linux allows a process 65,530."""
    yield
    jax.clear_caches()
