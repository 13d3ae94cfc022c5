"""Fine-tunes a pretrained network with a new head, with early stopping and a checkpoint.

The network is pretrained here on the digits 0 to 4, and then fine-tuned on a few examples of 5 to 9.
"""

import tempfile

import equinox as eqx
import jax
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import sgdjax

WIDTH = 300


def predict(model, x):
    return model["head"](model["body"](x))


def compute_loss(model, example):
    return optax.softmax_cross_entropy_with_integer_labels(predict(model, example[0]), example[1])


def pretrain(data, key):
    body_key, head_key, run_key = jax.random.split(key, 3)
    body = eqx.nn.MLP(64, WIDTH, WIDTH, 1, final_activation=jax.nn.relu, key=body_key)
    model = {"body": body, "head": eqx.nn.Linear(WIDTH, 5, key=head_key)}
    return sgdjax.minimize(compute_loss, model, data, optax.adam(1e-3), key=run_key, epochs=10).params["body"]


def main():
    x, y = load_digits(return_X_y=True)
    x = x / 16
    keys = jax.random.split(jax.random.key(0), 3)
    start = {"body": pretrain((x[y < 5], y[y < 5]), keys[0]), "head": eqx.nn.Linear(WIDTH, 5, key=keys[1])}
    x, x_test, y, y_test = train_test_split(x[y >= 5], y[y >= 5] - 5, test_size=0.4, random_state=0)
    x, x_valid, y, y_valid = train_test_split(x, y, test_size=0.3, random_state=0)

    method = sgdjax.AutoSGD(step_scale={"body": 0.5, "head": 1.0}, weight_decay=0.01)
    stop = sgdjax.Plateau(5, lambda model: sgdjax.evaluate(compute_loss, model, (x_valid, y_valid)), every=10)
    options = dict(key=keys[2], batch_size=16, stop=stop)
    with tempfile.TemporaryDirectory() as directory:
        sgdjax.save(f"{directory}/20", sgdjax.minimize(compute_loss, start, (x, y), method, steps=20, **options).state)

        # Another process would start here. The checkpoint also holds the best model so far.
        template = sgdjax.minimize(compute_loss, start, (x, y), method, steps=0, **options).state
        state = sgdjax.restore(f"{directory}/20", template)
    fit = sgdjax.resume(compute_loss, state, (x, y), method, steps=1000, stop=stop)

    accuracy = float((jax.vmap(lambda x: predict(fit.params, x))(x_test).argmax(1) == y_test).mean())
    print(fit, f"Held-out accuracy: {accuracy:.1%}", sep="\n")
    return accuracy


if __name__ == "__main__":
    main()
