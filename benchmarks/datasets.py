"""Readers for the public data sets. `data_directory` is their common parent directory."""

import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.numpy import exp
from sklearn.datasets import load_svmlight_file


def _predict_lanczos(b, x):
    return b[0] * exp(-b[1] * x) + b[2] * exp(-b[3] * x) + b[4] * exp(-b[5] * x)


def _predict_gauss(b, x):
    return b[0] * exp(-b[1] * x) + b[2] * exp(-(((x - b[3]) / b[4]) ** 2)) + b[5] * exp(-(((x - b[6]) / b[7]) ** 2))


NIST_MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": _predict_gauss,
    "Gauss2": _predict_gauss,
    "Hahn1": lambda b, x: jnp.polyval(b[3::-1], x) / (1 + x * jnp.polyval(b[:3:-1], x)),
    "Lanczos1": _predict_lanczos,
    "Lanczos2": _predict_lanczos,
    "Lanczos3": _predict_lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * exp(-b[2] * x[1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
}


def read_nist_nonlinear(data_directory):
    """Yields name, model, (x, y), the two starts, the certified values and their standard deviations."""
    for name, model in NIST_MODELS.items():
        path = Path(data_directory, "nist_nonlinear", f"{name}.dat")
        values = np.array([row.split() for row in re.findall(r"^\s*b\d+ =(.*)$", path.read_text(), re.M)], float)
        table = np.loadtxt(path, skiprows=60)
        y = np.log(table[:, 0]) if name == "Nelson" else table[:, 0]
        yield name, model, (table[:, 1:].squeeze(), y), values[:, :2].T, values[:, 2], values[:, 3]


def read_nist_linear(data_directory):
    """Yields name, (X, y), the certified values and their standard deviations."""
    for path in sorted(Path(data_directory, "nist_linear").glob("*.dat")):
        terms = np.array(re.findall(r"^\s*B(\d+)\s+(\S+)\s+(\S+)", path.read_text(), re.M), float)
        table = np.loadtxt(path, skiprows=60)
        x = table[:, 1:] ** terms[:, 0] if table.shape[1] == 2 else np.c_[np.ones(len(table)), table[:, 1:]]
        yield path.stem, (x, table[:, 0]), terms[:, 1], terms[:, 2]


def read_housing(data_directory):
    table = pd.read_csv(Path(data_directory, "tables", "california_housing.csv")).dropna().select_dtypes("number")
    return table.iloc[:, :-1].to_numpy(), table.iloc[:, -1].to_numpy()


def read_mnist(data_directory):
    table = np.loadtxt(Path(data_directory, "tables", "mnist_5k.csv.gz"), delimiter=",")
    return table[:, :-1] / 255, table[:, -1].astype(int)


def read_libsvm(data_directory, name):
    x, y = load_svmlight_file(str(Path(data_directory, "libsvm", name)))
    return x, (y > 0).astype(float)
