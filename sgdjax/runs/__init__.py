"""Code shared by both solvers: the method, record and stopping-rule interfaces, and run inputs and results."""
