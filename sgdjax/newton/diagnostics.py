"""Says why Auto did not converge, and what would help. It runs on the host, and only after such a run."""

import jax
import jax.numpy as jnp
import numpy as np

from sgdjax._jax.control import map_in_chunks
from sgdjax._jax.dataflow import NONSMOOTH_OPERATIONS
from sgdjax._jax.staging import find_staged
from sgdjax.newton.convergence import Verdict
from sgdjax.newton.kernels import FlatLoss
from sgdjax.newton.objective import FlatObjective
from sgdjax.newton.solver import SolverState
from sgdjax.state.results import Status

_MAX_NAMES = 5
_MIN_NETWORK_SIZE = 1000
_STEP_FRACTIONS = 0.25 ** np.arange(1, 20)  # of the step that could remove the whole loss
_TRUSTED_ROUNDINGS = 100  # of the loss, beyond which a difference of losses can be trusted
_SLOPE_TOLERANCE = 0.2
_NETWORK_ADVICE = (
    " To train a network or embeddings, use sgdjax.AutoSGD(), "
    "which needs no step size and does not seek the exact minimum."
)
_FLOAT64_ADVICE = 'Turn on float64 with jax.config.update("jax_enable_x64", True) and use it throughout the loss'
_KINK_ADVICE = (
    "The loss has a kink here. A piecewise linear loss of each prediction x @ w alone is solved exactly as Linear(fn), "
    "and |w| as an L1 penalty. Smooth any other, as optax.huber_loss does, or use SGD or optax."
)


def explain_status(objective: FlatObjective, state: SolverState, status: Status) -> str | None:
    """The warning for a run that ended with this status, if it needs one."""
    verdict = Verdict(int(state.test.verdict))
    is_network = objective.size >= _MIN_NETWORK_SIZE and not objective.loss.summands.is_linear
    if status is Status.CONVERGED or verdict is Verdict.MINIMISER or state.iteration_count == 0:
        return None
    if status is Status.COMPLETED or verdict is not Verdict.UNDECIDED:
        return _explain_verdict(objective, state, verdict) + _NETWORK_ADVICE * is_network
    # A stopping rule ended the run. The path to a network's exact minimiser may pass no point that predicts well.
    is_doubtful = status is Status.STALLED and is_network
    return f"Auto's first steps need not improve a held-out score.{_NETWORK_ADVICE}" if is_doubtful else None


def explain_rounded_answer(dtype: np.dtype) -> str:
    return (
        f"Auto found a minimiser in float64, but rounding it to {dtype}, the dtype of params, changes the loss too "
        "much. Start from NumPy float64 arrays or Python floats, or centre the columns and the targets."
    )


def _explain_verdict(objective: FlatObjective, state: SolverState, verdict: Verdict) -> str:
    loss = float(state.point.loss)
    names = _format_names(objective, state.test.involved)
    if verdict is Verdict.UNBOUNDED:
        return (
            f"The loss is unbounded below: Auto followed it down to {loss:.3g}. "
            "Check its sign and that no term is missing, or add a Box or an L2 penalty."
        )
    if verdict is Verdict.NO_FINITE_MINIMISER:
        return (
            f"The loss has no finite minimiser along {names}: it goes on falling, ever more slowly, the further "
            "they move. That happens when a column separates the classes, even in a few rows, or when the model can "
            "fit any data. Add an L2 penalty or a Box."
        )
    if verdict is Verdict.PLATEAU:
        return (
            f"Auto ended on a plateau, with a loss of {loss:.9g}: here {names} have no effect, though elsewhere "
            "they may. Start them where the model responds to them, and networks at random values. "
            "If they should have an effect here, test the gradient with sgdjax.check_gradient."
        )
    if verdict is Verdict.NONFINITE_GRADIENT:
        row = (
            f"row {objective.call_kernel(_find_nonfinite_row, state.point.x)}" if objective.has_all_rows else "some row"
        )
        return (
            f"The loss is finite at the start, but its gradient is not finite at {row}, as that of a square root "
            "or a norm is not at 0. Start elsewhere, or keep the parameters away from there with a Box."
        )
    facts = f"The loss is {loss:.9g}, and the predicted reduction is {state.schedule.decrement:.2g}."
    if verdict is Verdict.INSUFFICIENT_PRECISION:
        remedy = "Centre" if _is_float64(objective) else f"{_FLOAT64_ADVICE}, or centre"
        return (
            f"{objective.precision} is too coarse for this problem: rounding changes the loss too much. "
            f"{remedy} the columns and the targets. {facts}"
        )
    if verdict is Verdict.STALLED or state.test.stalled_count > 0:
        cause = _find_gradient_fault(objective, state)
        if verdict is Verdict.STALLED or cause:
            facts += f" The gradient is not 0 in {names}." if names else ""
            return f"Auto stalled before its optimality test held. {facts} {cause or _guess_cause(objective, state)}"
    return f"Auto spent its budget before converging. {facts} Continue with sgdjax.resume."


def _is_float64(objective: FlatObjective) -> bool:
    return objective.precision == np.float64


def _format_names(objective: FlatObjective, mask: np.ndarray) -> str:
    names = []
    count = 0
    for path, leaf in jax.tree.leaves_with_path(objective.loss.unpack(mask)):
        indices = np.argwhere(leaf)
        name = f"params{jax.tree_util.keystr(path)}"
        count += len(indices)
        names += [name + (str(index.tolist()) if len(index) else "") for index in indices[:_MAX_NAMES]]
    return ", ".join(names[:_MAX_NAMES]) + f" and {count - _MAX_NAMES:,} more" * (count > _MAX_NAMES)


def _find_nonfinite_row(loss: FlatLoss, x: jax.Array) -> jax.Array:
    """A kernel for the first row whose gradient is not finite."""

    def is_finite(row: jax.Array) -> jax.Array:
        return jnp.isfinite(loss.compute_row_gradients(x, jax.tree.map(lambda leaf: leaf[None], row))).all()

    return jnp.argmin(map_in_chunks(is_finite, loss.dataset.data, x.size + loss.summands.activation_count))


def _find_gradient_fault(objective: FlatObjective, state: SolverState) -> str | None:
    """Compares the loss with its gradient over downhill steps of many lengths."""
    (x, loss, gradient) = state.point
    penalty = objective.penalty
    scale = state.curvature.hessian.scale
    slope = penalty.compute_projected_gradient(x, gradient, scale) / scale
    step = -(slope / objective.xp.norm(slope)) * ((abs(loss) or 1) / objective.xp.norm(slope)) / scale
    points = objective.evaluate_trials(
        [penalty.project(x + fraction * step) for fraction in _STEP_FRACTIONS.astype(x.dtype)]
    )
    rises = np.array([point.loss - loss for point in points], float)
    # The slope times the step, at each end.
    l1_changes = np.array([penalty.compute_l1_change(x, point.x) for point in points], float)
    before = np.array([np.vdot(gradient, point.x - x) for point in points]) + l1_changes
    after = np.array([np.vdot(point.gradient, point.x - x) for point in points]) + l1_changes

    is_trusted = abs(before) > _TRUSTED_ROUNDINGS * objective.eps * abs(loss)
    ratios = (rises / before)[(abs(after / before - 1) < _SLOPE_TOLERANCE) & is_trusted]
    if len(ratios) > 2 and np.all(abs(ratios - 1) > _SLOPE_TOLERANCE) and np.ptp(ratios[-3:]) < _SLOPE_TOLERANCE:
        return "The gradient may be wrong, since the loss does not follow it. Test it with sgdjax.check_gradient."
    # A smooth slope changes in proportion to the step. At a kink it jumps by about as much for every short step.
    jumps = (after / before - 1)[(before < 0) & np.isfinite(after)][-4:]
    has_jump = len(jumps) > 0 and np.all(jumps < -_SLOPE_TOLERANCE) and jumps.min() > 4 * jumps.max()
    return (
        _KINK_ADVICE if has_jump and not objective.loss.summands.operations.isdisjoint(NONSMOOTH_OPERATIONS) else None
    )


def _guess_cause(objective: FlatObjective, state: SolverState) -> str:
    summands = objective.loss.summands
    if not summands.is_nonsmooth and all(staged.is_piecewise_linear for staged in find_staged(summands)):
        return _KINK_ADVICE
    if state.point.loss < -abs(state.first_loss) / objective.eps**0.5:
        return "It has fallen so far that it may be unbounded below. Check its sign, or add a Box or an L2 penalty."
    if abs(state.point.loss) < objective.eps * abs(state.first_loss):
        return "It is nearly 0, so the model may be able to fit any data. Add an L2 penalty."
    advice = "Try another start, or keep the parameters where the loss is smooth with a Box."
    if not summands.operations.isdisjoint(NONSMOOTH_OPERATIONS):
        advice = f"The loss may have a kink here. {advice}"
    return advice if _is_float64(objective) else f"{objective.precision} may be too coarse. {_FLOAT64_ADVICE}. {advice}"
