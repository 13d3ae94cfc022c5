"""Matrix factorisation on generated ratings. Each step updates only the embedding rows that its batch reads."""

import jax
import numpy as np

import sgdjax

NOISE_STD = 0.3


def compute_loss(tables, rating):
    user, item, stars = rating
    return (3 + tables["users"][user] @ tables["items"][item] - stars) ** 2


def main(user_count=5000, item_count=2000, rating_count=400_000):
    rng = np.random.default_rng(0)
    user_factors = rng.normal(0, 0.7, (user_count, 4))
    item_factors = rng.normal(0, 0.7, (item_count, 4))
    user = rng.integers(user_count, size=rating_count)
    item = rng.integers(item_count, size=rating_count)
    stars = 3 + np.sum(user_factors[user] * item_factors[item], 1) + rng.normal(0, NOISE_STD, rating_count)
    train, held_out = zip(*(np.split(column, [rating_count * 9 // 10]) for column in (user, item, stars)), strict=True)

    start = {"users": rng.normal(0, 0.1, (user_count, 10)), "items": rng.normal(0, 0.1, (item_count, 10))}
    stop = sgdjax.Plateau(2, metric=lambda tables: sgdjax.evaluate(compute_loss, tables, held_out), min_delta=1e-3)
    fit = sgdjax.minimize(compute_loss, start, train, sgdjax.AutoSGD(), key=jax.random.key(0), stop=stop)
    return float(np.sqrt(fit.history.metric.min()))


if __name__ == "__main__":
    print(f"The held-out error is {main():.3f} stars. The noise alone is {NOISE_STD}.")
