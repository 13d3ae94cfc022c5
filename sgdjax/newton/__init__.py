"""`Auto`: a trust-region Newton solver that runs in NumPy in an eager call, and as `lax` loops when it is traced.

An eager call compiles only kernels, the functions of the data such as those in `kernels.py`. Start at `solver.py`.
"""
