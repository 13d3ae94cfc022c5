"""Fits a robust regression with nothing to tune, on the raw diabetes data in scikit-learn (Efron et al., 2004)."""

import numpy as np
import optax
from sklearn.datasets import load_diabetes

import sgdjax

x, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
train = (x[:350], y[:350])
test = (x[350:], y[350:])

objective = sgdjax.Linear(lambda prediction, y: optax.huber_loss(prediction, y, delta=50.0))  # or any loss of yours
start = np.zeros(x.shape[1]), 0.0  # the weights and the bias
fit = sgdjax.minimize(objective, start, train)

print(fit.status.name)
print(sgdjax.uncertainty(objective, fit.params, train))
print(
    f"Held-out loss: {sgdjax.evaluate(objective, start, test):.0f} before, "
    f"{sgdjax.evaluate(objective, fit.params, test):.0f} after"
)
