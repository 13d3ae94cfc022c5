"""Standard errors of a fit.

`uncertainty.py` is the entry point. `moments.py` and `passes.py` compute the sums over the data, `covariance.py`
derives and validates the covariance, and `report.py` defines the result.
"""
