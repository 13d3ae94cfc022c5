"""The public entry points. Start reading here.

Each call validates its arguments in `preparation.py`. `execute` then runs the loop of `stochastic/loop.py`: in segments
if the call is eager (`stochastic/eager_driver.py`), and as one scan if it is traced (`stochastic/traced_driver.py`).
Each step calls the method's update rule, which for user-defined methods is `ProximalRule.step` in `runs/method.py`.
An eager `Auto` does not use that loop: `newton/eager_driver.py` runs the solver of `newton/solver.py` in NumPy.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp

from sgdjax._jax.compilation import run_compiled, run_transformable
from sgdjax._jax.placement import prefer_host, with_host_preference
from sgdjax._jax.tuning import call_with_precise_products
from sgdjax.base.pytrees import PyTree, will_be_traced
from sgdjax.data.padding import FULL_PASS_LIMITS
from sgdjax.data.samplers import Sampler, Shuffle
from sgdjax.data.streams.readers import WindowReader
from sgdjax.newton.eager_driver import NewtonDriver
from sgdjax.newton.method import Auto
from sgdjax.objectives.forms import Loss, split_penalties
from sgdjax.objectives.problem import Problem
from sgdjax.preparation import (
    RunRequest,
    check_resumable,
    choose_default_method,
    get_resumed_method,
    prepare_call,
    validate_new_run,
    validate_resumed_run,
)
from sgdjax.runs.call import Budget, PreparedCall
from sgdjax.runs.data_loading import check_eager_reading, create_retracer, prepare_full_problem
from sgdjax.runs.method import Method
from sgdjax.runs.precision import ArrayType, get_ambient_precision, get_result_type, prepare_in_float64
from sgdjax.runs.recording import Records
from sgdjax.runs.stopping import FullPass, Stop, as_stop
from sgdjax.runs.stream_passes import compute_stream_totals
from sgdjax.state.results import Result
from sgdjax.state.run_state import State
from sgdjax.stochastic.data_providers import DataProvider, StreamProvider
from sgdjax.stochastic.eager_driver import EagerDriver
from sgdjax.stochastic.methods.from_optax import MethodLike, as_method
from sgdjax.stochastic.sweep import run_sweep
from sgdjax.stochastic.traced_driver import run_traced


def minimize(
    loss: Loss,
    params: PyTree,
    data: PyTree,
    method: MethodLike | None = None,
    *,
    key: chex.PRNGKey | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    sampler: Sampler = Shuffle(),
    stop: Stop | Sequence[Stop] | None = None,
    record: Records = None,
    progress: bool | None = None,
    microbatch_size: int | None = None,
) -> Result:
    """Minimises Q(w) = 1/N Σ loss(w, data[i]), starting from `params`.

    Args:
        loss: The function `loss(params, example)` of one row of the data, or an objective such as `LeastSquares`.
        params: The starting point, as any pytree. Its floating-point leaves are trained.
        data: A pytree of arrays or pandas objects with one row for each example, `Draws` or a `Stream`.
        method: A method such as `SGD(0.01)`, or any optax optimiser. The default needs no tuning. It is `Auto()`, or
            `AutoSGD()` where that cannot apply, as with `BatchLoss`, `Draws`, or a network on a `Stream`.
        key: The random key that orders the rows. It is optional for `Auto`, which then uses `jax.random.key(0)`.
        epochs: The budget, in epochs of ceil(N / batch_size) steps. `Auto` needs no budget, and `AutoSGD` none
            if it has a stopping rule.
        steps: The budget in steps, in place of `epochs`.
        batch_size: The number of examples in each step. The default is 1 for `SGD` and min(32, N) for optax. With N,
            every step is a step of gradient descent.
        sampler: The rule that chooses the rows of each step, such as `Shuffle()` or `WithReplacement()`.
        stop: A rule that may end the run before its budget is spent, such as `Plateau(5)`, or a list of rules.
        record: A `Record` that specifies what goes into the history, or a list or dict of them. By default the history
            holds the mean batch loss of each epoch.
        progress: Whether to show a bar. By default one appears on long runs in a terminal or a notebook.
        microbatch_size: The number of rows in each slice of a batch, to bound the memory of its gradient. For a loss of
            one example the run is the same, up to rounding. A `BatchLoss` is called on each slice in turn.

    Returns:
        A `Result` with the answer, the status, the history, and a state from which to resume.

    Raises:
        DivergenceError: If an eager run diverges. Under jit or vmap, `params` is NaN and the status is DIVERGED.
        Interrupted: If Ctrl-C stops an eager run.
        ValueError: If the data is invalid, or if the arguments are incompatible.

    >>> x = jnp.linspace(0, 1, 50)
    >>> loss = lambda w, example: (w * example[0] - example[1]) ** 2
    >>> fit = sgdjax.minimize(loss, 0.0, (x, 2 * x), sgdjax.SGD(0.1), key=jax.random.key(0), epochs=10)
    >>> round(float(fit.params), 3)
    2.0
    """
    stop_rule = as_stop(stop)
    has_step_budget = steps is not None
    if method is None:
        requests_batches = has_step_budget or batch_size is not None
        chosen_method = choose_default_method(loss, params, data, requests_batches, stop_rule is not None)
    else:
        chosen_method = as_method(method)
    request = RunRequest(
        loss,
        params,
        chosen_method,
        method is None,
        key,
        batch_size,
        microbatch_size,
        sampler,
        stop_rule,
        has_step_budget,
    )

    def prepare(data: PyTree, is_promoted: bool) -> PreparedCall:
        arguments, initial_state = validate_new_run(request, data, is_promoted)
        return prepare_call(arguments, initial_state, Budget.from_arguments(arguments, epochs, steps), record)

    return execute(prepare, chosen_method, data, (loss, params, key, stop_rule), progress)


def resume(
    loss: Loss,
    state: State,
    data: PyTree,
    method: MethodLike | None = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    stop: Stop | Sequence[Stop] | None = None,
    record: Records = None,
    progress: bool | None = None,
    microbatch_size: int | None = None,
) -> Result:
    """Continues a run, with exactly the same result as an uninterrupted run.

    Args:
        loss: The objective. Its penalties and the arrays that it holds may have changed.
        state: The `.state` of a result. It stores the key, the batch size and the sampler.
        data: Data with as many rows as before.
        method: The same kind of method as before. Its step size may have changed. It can be left out if it was
            `Auto` or `AutoSGD`.
        epochs: The number of further epochs.
        steps: The number of further steps, in place of `epochs`.
        stop: The stopping rules, as for `minimize`. If a `Plateau` is left out, its best point stays in the state,
            and is the answer until another step is taken.
        record: The records, as for `minimize`.
        progress: Whether to show a bar, as for `minimize`.
        microbatch_size: The number of rows in each slice of a batch, as for `minimize`. The state does not store it.

    Returns:
        A `Result`, whose history covers this call alone.

    Raises:
        ValueError: If the state was made for another method, other parameter shapes or data of another length.
        DivergenceError: If an eager run diverges.

    >>> loss, y, method = lambda w, y: (w - y) ** 2, jnp.arange(10.0), sgdjax.SGD(0.01)
    >>> part = sgdjax.minimize(loss, 0.0, y, method, key=jax.random.key(0), steps=7)
    >>> whole = sgdjax.minimize(loss, 0.0, y, method, key=jax.random.key(0), steps=20)
    >>> bool(sgdjax.resume(loss, part.state, y, method, steps=13).params == whole.params)
    True
    """
    check_resumable(state)
    chosen_method = get_resumed_method(state) if method is None else as_method(method)
    stop_rule = as_stop(stop)

    def prepare(data: PyTree, is_promoted: bool) -> PreparedCall:
        arguments, initial_state = validate_resumed_run(
            loss, state, data, chosen_method, microbatch_size, stop_rule, is_promoted
        )
        return prepare_call(
            arguments, initial_state, Budget.from_arguments(arguments, epochs, steps, state.step), record
        )

    return execute(prepare, chosen_method, data, (loss, state, stop_rule), progress)


def evaluate(loss: Loss, params: PyTree, data: PyTree, *, batch_size: int | None = None) -> chex.Array:
    """Computes Q(w) = 1/N Σ loss(w, data[i]), in blocks, so that it is accurate and needs little memory.

    Args:
        loss: A loss of one example, or an objective.
        params: The parameters w.
        data: Data in any form that `minimize` takes, except `Draws`.
        batch_size: The number of consecutive rows in each call of a `BatchLoss`. The batches' losses are weighted by
            their sizes. The default is 256 or, in a run's `Record` function or stopping rule, the run's batch size.

    Returns:
        The value of Q, with any penalty. It is infinite outside a constraint. An eager call computes it in float64,
        and returns a NumPy float64 if `params` holds NumPy float64 or Python floats.

    Raises:
        ValueError: If the data is invalid.

    >>> float(sgdjax.evaluate(lambda w, y: (w - y) ** 2, 3.0, jnp.array([1.0, 2.0, 3.0, 6.0])))
    3.5
    """
    return evaluate_objective(loss, params, data, batch_size)


def sweep(fn: Callable[..., PyTree], **axes: PyTree) -> PyTree:
    """Calls fn(**point) at every point of a grid.

    One compiled program works through the grid a chunk at a time, on all cores or local devices. Arrays that `fn`
    closes over are shared by all points. A run that diverges has NaN for its `params`, and does not affect the others.
    A long sweep shows a progress bar in a terminal or a notebook, and Ctrl-C ends it.

    Args:
        fn: A JAX function with one keyword argument for each axis. It receives the entries of the axes as tracers.
        axes: The values of each argument, as an array, a list, or a pytree of arrays with one leading axis.

    Returns:
        The results of `fn`, each with one leading dimension for each axis, in the order of the keywords.

    Raises:
        TypeError: If the entries of an axis differ in more than their numbers.
        ValueError: If there is no axis, or if one is empty.

    >>> def run(key, rate):
    ...     return sgdjax.minimize(lambda w, y: (w - y) ** 2, 0.0, jnp.arange(9.0), sgdjax.SGD(rate), key=key, epochs=5)
    >>> sgdjax.sweep(run, key=jax.random.split(jax.random.key(0), 20), rate=[0.1, 0.01, 0.001]).params.shape
    (20, 3)
    """
    return run_sweep(fn, axes)


def execute(
    prepare: Callable[[PyTree, bool], PreparedCall],
    method: Method,
    data: PyTree,
    other_inputs: PyTree,
    progress: bool | None,
) -> Result:
    """`prepare` takes the data, and whether to promote the parameters to float64."""
    with contextlib.ExitStack() as placement:  # it ends before the step loop, to which Auto may fall back
        if isinstance(method, Auto):
            placement.enter_context(prefer_host((data, other_inputs)))
            call, precision = prepare_in_float64(prepare, data, other_inputs)
        else:
            call = prepare(data, False)
            precision = get_ambient_precision()
        arguments = call.arguments
        run = call.run
        initial_state = call.initial_state
        budget = call.budget
        if arguments.reader is not None:
            check_eager_reading(run, initial_state)
        if will_be_traced(run, initial_state):
            if any(call.callbacks) or progress:
                raise ValueError(
                    "Record's callback and progress=True run on the host, so they need an eager call, "
                    "outside jit, vmap, grad and sweep. Record(fn) works everywhere."
                )
            answer, state, (status, histories) = run_traced(run, initial_state, budget.steps)
            return call.result_builder.build(answer, state, status, histories)
        if isinstance(arguments.method, Auto):
            return NewtonDriver(call, precision).run_to_completion(progress)
    provider = DataProvider(budget.steps)
    if isinstance(arguments.reader, WindowReader):
        provider = StreamProvider(budget.steps, budget.open_epochs, arguments.reader, call.retrace, arguments.method)
    return EagerDriver(run, initial_state, provider, call.callbacks, call.result_builder).run_to_completion(progress)


@with_host_preference
def evaluate_objective(loss: Loss, params: PyTree, data: PyTree, batch_size: int | None) -> chex.Array:
    def prepare(data: PyTree, is_promoted: bool) -> PyTree:
        return prepare_full_problem(loss, params, data, batch_size, is_promoted)

    (problem, model, reader), precision = prepare_in_float64(prepare, data, (loss, params))
    layout = problem.layout
    trained = model.params
    with jax.enable_x64(precision.uses_x64):
        retrace = create_retracer(split_penalties(loss)[0], layout, trained)
        problem = replace(problem, layout=layout.without_frozen)
        if reader is not None:
            check_eager_reading(problem, trained)
            totals = compute_stream_totals(problem, reader, retrace, trained, 0, gradient=False)
            value = run_compiled(_compute_full_loss, problem, totals, trained)
        elif will_be_traced(problem, trained):
            return run_transformable(_compute_full_loss, problem, problem, trained)
        else:
            problem = problem.pad_dataset(FULL_PASS_LIMITS)
            value = run_compiled(_compute_full_loss, problem, problem, trained)
    array_types = list(map(ArrayType.from_leaf, layout.select_trained(jax.tree.leaves(params)), layout.dtypes))
    return get_result_type(array_types).convert(value)


def _compute_full_loss(problem: Problem, full_pass: FullPass, params: PyTree) -> jax.Array:
    loss = call_with_precise_products(lambda: full_pass.compute_full_loss(params))
    loss = jnp.where(problem.is_infeasible(params), jnp.inf, loss)
    if problem.has_faulty_data is None:
        return loss
    return loss * jnp.where(problem.has_faulty_data, jnp.nan, 1).astype(loss.dtype)
