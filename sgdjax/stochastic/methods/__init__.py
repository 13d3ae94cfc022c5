"""The stochastic methods. `runs/method.py` and `runs/update_rule.py` define their interfaces."""
