"""The step loop, and the drivers that run it eagerly, under a transformation or over a grid."""
