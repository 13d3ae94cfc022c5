"""Minibatch training without hyperparameters.

`rule.py` takes the step, `eigenbasis.py` chooses the coordinates in which Adam runs, and `step_size.py` adapts the
step size of each leaf.
"""
