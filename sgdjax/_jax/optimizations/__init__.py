"""Optimisations that depend on the internals of JAX, XLA or optax.

Each falls back to plain JAX for inputs that it does not recognise, and has a test that fails if it no longer applies.
`benchmarks/optimizations.py` times them one at a time.
"""
