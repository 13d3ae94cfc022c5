"""Stochastic gradient descent for finite sums Q(w) = 1/N Σ Q_i(w), in JAX."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from sgdjax.api import evaluate, minimize, resume, sweep
from sgdjax.data.batching import draw_batches
from sgdjax.data.samplers import Cyclic, Shuffle, ShuffleOnce, Weighted, WithReplacement
from sgdjax.data.sources import Draws
from sgdjax.data.streams.chunks import Stream
from sgdjax.gradients.check import GradientCheck, Verdict, assert_gradient, check_gradient
from sgdjax.gradients.differences import Scheme, difference_errors
from sgdjax.inference.profile import compute_profile_interval
from sgdjax.inference.report import Errors, Uncertainty
from sgdjax.inference.uncertainty import uncertainty
from sgdjax.newton.method import Auto
from sgdjax.objectives.forms import BatchLoss, LeastSquares, Linear, Penalized, TableLoss
from sgdjax.objectives.penalties import L1, L2, Ball, Box, ElasticNet, Prox
from sgdjax.runs.plateau import Plateau
from sgdjax.runs.recording import Record
from sgdjax.runs.stopping import GradientNorm, StopWhen
from sgdjax.state.checkpoints import restore, save
from sgdjax.state.results import ConvergenceWarning, DivergenceError, History, Interrupted, Result, Status
from sgdjax.state.run_state import State
from sgdjax.stochastic.methods.auto_sgd.method import AutoSGD
from sgdjax.stochastic.methods.lazy import Lazy
from sgdjax.stochastic.methods.saga import SAGA
from sgdjax.stochastic.methods.schedules import InverseTime
from sgdjax.stochastic.methods.sgd import SGD
from sgdjax.stochastic.methods.svrg import SVRG
from sgdjax.stochastic.methods.wrappers import Averaged, StochasticRounding

if TYPE_CHECKING:
    from sgdjax import extend, theory

__all__ = [
    "L1",
    "L2",
    "SAGA",
    "SGD",
    "SVRG",
    "Auto",
    "AutoSGD",
    "Averaged",
    "Ball",
    "BatchLoss",
    "Box",
    "ConvergenceWarning",
    "Cyclic",
    "DivergenceError",
    "Draws",
    "ElasticNet",
    "Errors",
    "GradientCheck",
    "GradientNorm",
    "History",
    "Interrupted",
    "InverseTime",
    "Lazy",
    "LeastSquares",
    "Linear",
    "Penalized",
    "Plateau",
    "Prox",
    "Record",
    "Result",
    "Scheme",
    "Shuffle",
    "ShuffleOnce",
    "State",
    "Status",
    "StochasticRounding",
    "StopWhen",
    "Stream",
    "TableLoss",
    "Uncertainty",
    "Verdict",
    "Weighted",
    "WithReplacement",
    "assert_gradient",
    "check_gradient",
    "compute_profile_interval",
    "difference_errors",
    "draw_batches",
    "evaluate",
    "extend",
    "minimize",
    "restore",
    "resume",
    "save",
    "sweep",
    "theory",
    "uncertainty",
]


def __getattr__(name: str) -> ModuleType:
    # These load on first use: scikit-learn and matplotlib are extras, and a fit needs none of them.
    if name in ("estimators", "extend", "plot", "theory"):
        return importlib.import_module(f"sgdjax.{name}")
    raise AttributeError(f"module 'sgdjax' has no attribute {name!r}")
