"""Code that depends on JAX or XLA internals: staging, the program cache, control flow and tuning."""
