"""Value types, pytree arithmetic and argument checks, all independent of optimisation."""
