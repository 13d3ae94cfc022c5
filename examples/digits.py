"""Trains an Equinox network with dropout on scikit-learn's digits, and stops early on a validation set."""

import equinox as eqx
import jax
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import sgdjax


class Network(eqx.Module):
    hidden: eqx.nn.Linear
    dropout: eqx.nn.Dropout
    output: eqx.nn.Linear

    def __call__(self, x, key=None):
        return self.output(self.dropout(jax.nn.relu(self.hidden(x)), key=key, inference=key is None))


def compute_metrics(logits, labels):
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return loss, (logits.argmax(-1) == labels).mean()


def compute_batch_loss(network, _, batch, key):
    loss, accuracy = compute_metrics(jax.vmap(network)(batch[0], jax.random.split(key, len(batch[0]))), batch[1])
    return loss, (None, {"accuracy": accuracy})


def main():
    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x / 16, y, test_size=0.2, random_state=0)
    x, x_valid, y, y_valid = train_test_split(x, y, test_size=0.15, random_state=0)
    keys = jax.random.split(jax.random.key(0), 3)
    network = Network(eqx.nn.Linear(64, 256, key=keys[0]), eqx.nn.Dropout(0.3), eqx.nn.Linear(256, 10, key=keys[1]))

    stop = sgdjax.Plateau(30, metric=lambda network: compute_metrics(jax.vmap(network)(x_valid), y_valid)[0])
    fit = sgdjax.minimize(
        sgdjax.BatchLoss(compute_batch_loss), network, (x, y), optax.adam(3e-3), key=keys[2], epochs=500, stop=stop
    )

    # fit.params is the network with the lowest validation loss.
    accuracy = float(compute_metrics(jax.vmap(fit.params)(x_test), y_test)[1])
    print(fit)
    print(f"Accuracy: {fit.history.aux['accuracy'][-1]:.1%} in the last epoch of training, {accuracy:.1%} held out")
    return accuracy


if __name__ == "__main__":
    main()
