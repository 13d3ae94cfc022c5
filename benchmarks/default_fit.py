"""Times the default fit against its peers: first calls, warm calls, sweeps and classifiers.

python benchmarks/default_fit.py [--only first warm curves classes logistic profile memory] [--repeats 3]

A ratio above 1 means that sgdjax is faster. First calls run in new processes, with cached bytecode and
without JAX's compilation cache.
"""

import argparse
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import optimize
from sklearn.linear_model import LogisticRegression
from timing import print_header, print_machine_info, print_row, run_python, time_call, time_contenders

import sgdjax


def create_models():
    """For each name: an objective, its mean loss as a plain function, a start and the data."""
    rng = np.random.default_rng(0)
    t = np.linspace(0, 5, 50)
    x = rng.normal(size=(500, 5))
    decay = 3 * np.exp(-0.7 * t) + 1 + 0.02 * rng.normal(size=50)
    returns = rng.normal(size=500) * (1 + 0.5 * np.sin(np.arange(500) / 20))

    def predict_decay(w, t):
        return w[0] * jnp.exp(-w[1] * t) + w[2]

    def integrate_decay(w, t):
        return jax.lax.scan(lambda y, _: (y - w[1] * (y - w[2]) * t / 50, None), w[0] + 0 * t, length=50)[0]

    def compute_cox_loss(w, x):
        return jnp.mean(jax.lax.cumlogsumexp(x @ w, reverse=True) - x @ w)

    def compute_garch_loss(w, returns):
        def update_variance(variance, r):
            return jnp.exp(w[0]) + jnp.exp(w[1]) * r**2 + jax.nn.sigmoid(w[2]) * variance, variance

        variances = jax.lax.scan(update_variance, returns.var(), returns)[1]
        return jnp.mean(jnp.log(variances) + returns**2 / variances)

    def compute_mixture_loss(w, y):
        return -jnp.logaddexp(
            -w[2] - ((y - w[0]) / jnp.exp(w[2])) ** 2 / 2, -w[3] - ((y - w[1]) / jnp.exp(w[3])) ** 2 / 2
        )

    def create_curve(model):
        return (
            sgdjax.LeastSquares(model),
            lambda w, data: jnp.mean((model(w, data[0]) - data[1]) ** 2),
            np.ones(3),
            (t, decay),
        )

    def compute_poisson_loss(z, y):
        return jnp.exp(z) - y * z

    counts = 1.0 * rng.poisson(np.exp(0.2 * x.sum(1)))
    sorted_x = x[np.argsort(rng.exponential(np.exp(-x[:, 0])))]
    return {
        "curve": create_curve(predict_decay),
        "Poisson": (
            sgdjax.Linear(compute_poisson_loss),
            lambda w, data: compute_poisson_loss(data[0] @ w, data[1]).mean(),
            np.zeros(5),
            (x, counts),
        ),
        "Cox": (sgdjax.TableLoss(compute_cox_loss), compute_cox_loss, np.zeros(5), sorted_x),
        "GARCH": (sgdjax.TableLoss(compute_garch_loss), compute_garch_loss, np.array([-2.0, -2, 1]), returns),
        "mixture": (
            compute_mixture_loss,
            lambda w, y: compute_mixture_loss(w, y).mean(),
            np.array([-1.0, 1, 0, 0]),
            x[:, 0] + 2 * np.sign(x[:, 1]),
        ),
        "ODE": create_curve(integrate_decay),
    }


def print_first_call(name, contender):
    objective, mean_loss, start, data = create_models()[name]
    jax.jit(jnp.sin)(1.0).block_until_ready()  # excludes compiler start-up from both timings
    if contender == "sgdjax":
        elapsed, fit = time_call(lambda: sgdjax.minimize(objective, start, data))
        assert fit.status is sgdjax.Status.CONVERGED
    else:
        elapsed, _ = time_call(
            lambda: [jax.jit(transform(mean_loss))(start, data) for transform in (jax.value_and_grad, jax.hessian)]
        )
    print(elapsed)


def time_first_calls(repeats):
    print_header("The first call", "sgdjax, s", "jitting the value, gradient and Hessian, s", "times as long")
    for name in create_models():
        rounds = [
            [float(run_python(__file__, "--first", name, contender)[1]) for contender in ("sgdjax", "jit")]
            for _ in range(repeats)
        ]
        sgdjax_seconds, peer_seconds = np.median(rounds, 0)
        print_row(name, f"{sgdjax_seconds:.2f}", f"{peer_seconds:.2f}", f"{sgdjax_seconds / peer_seconds:.1f}")


def time_warm_calls(repeats):
    print_header("A warm small fit", "ms")
    for name, (objective, _, *arguments) in create_models().items():
        warm_seconds = time_contenders({name: lambda o=objective, a=arguments: sgdjax.minimize(o, *a)}, 10 * repeats)[1]
        print_row(name, f"{1e3 * warm_seconds[name]:.1f}")


def time_curves(repeats, curve_count=4000):
    print_header(
        f"{curve_count:,} curves", "first sweep, s", "warm sweep, s", "leastsq, s", "ratio", "solved", "by leastsq"
    )
    t = np.linspace(0.1, 5, 40)
    rng = np.random.default_rng(0)
    for name, model, typical_params in [
        ("one exponential", lambda w, t, xp=jnp: w[0] * xp.exp(-w[1] * t) + w[2], [3, 0.7, 1]),
        ("a difference of two", lambda w, t, xp=jnp: w[0] * (xp.exp(-w[1] * t) - xp.exp(-w[2] * t)), [5, 0.4, 1.5]),
    ]:
        start = np.array(typical_params, float)
        curves = model((start * rng.lognormal(0, 0.25, (curve_count, 3))).T[..., None], t, np)
        curves += 0.02 * rng.normal(size=curves.shape)

        def fit_curve(y, model=model, start=start):
            return sgdjax.minimize(sgdjax.LeastSquares(model), start, (t, y)).params

        def loop_over_curves(model=model, start=start, curves=curves):
            def compute_residuals(params, y):
                return model(params, t, np) - y

            return np.array([optimize.leastsq(compute_residuals, start, y)[0] for y in curves])

        contenders = {"sweep": lambda f=fit_curve, y=curves: sgdjax.sweep(f, y=y), "loop": loop_over_curves}
        first_seconds, warm_seconds, results = time_contenders(contenders, repeats)
        losses = np.array(
            [np.mean((model(np.asarray(w, float).T[..., None], t, np) - curves) ** 2, 1) for w in results.values()]
        )
        times = (
            f"{elapsed:.2f}"
            for elapsed in (
                first_seconds["sweep"],
                warm_seconds["sweep"],
                warm_seconds["loop"],
                warm_seconds["loop"] / warm_seconds["sweep"],
            )
        )
        print_row(name, *times, *np.sum(losses <= 1.001 * np.nanmin(losses, 0), 1))


def time_classes(_):
    from sgdjax.estimators import Classifier

    print_header("Classes, on 5,000 x 20", "first call, s", "LogisticRegression, s", "ratio", "loss above the peer's")
    for class_count in (100, 1000):
        rng = np.random.default_rng(0)
        y = np.arange(5000) % class_count
        x = rng.normal(size=(class_count, 20))[y] * 0.5 + rng.normal(size=(5000, 20))
        models = Classifier(penalty="l2", alpha=1 / 5000), LogisticRegression(max_iter=1000)
        sgdjax_seconds, peer_seconds = (time_call(lambda model=model, x=x, y=y: model.fit(x, y))[0] for model in models)
        losses = [
            np.sum(model.coef_**2) / 10_000 - np.log(model.predict_proba(x)[np.arange(5000), y]).mean()
            for model in models
        ]
        print_row(
            class_count,
            f"{sgdjax_seconds:.2f}",
            f"{peer_seconds:.2f}",
            f"{peer_seconds / sgdjax_seconds:.2f}",
            f"{losses[0] / losses[1] - 1:.0e}",
        )


def time_logistic(repeats):
    print_header("Logistic regression to 1e-6, warm", "sgdjax, ms", "fastest scikit-learn solver, ms", "ratio")
    for row_count, column_count, dtype in [
        (20_000, 20, float),
        (200_000, 50, float),
        (200_000, 50, np.float32),
        (10_000, 500, float),
    ]:
        rng = np.random.default_rng(0)
        z = rng.normal(size=(row_count, column_count)) + rng.normal(size=(row_count, 1))
        x = (z * rng.lognormal(0, 0.5, column_count)).astype(dtype)
        y = z @ rng.normal(size=column_count) / column_count**0.5
        y = (y + rng.logistic(size=row_count) > 0).astype(dtype)
        objective = sgdjax.Penalized(sgdjax.Linear(optax.sigmoid_binary_cross_entropy), sgdjax.L2(1 / row_count))

        def compute_loss(w, bias, x=x, y=y):
            z = x @ np.asarray(w, float) + bias
            return np.mean(np.logaddexp(0, z) - y * z) + np.sum(np.asarray(w, float) ** 2) / 2 / len(y)

        def fit_peer(solver, tolerance, x=x, y=y):
            model = LogisticRegression(solver=solver, tol=tolerance, max_iter=1000).fit(x, y)
            return model.coef_[0], model.intercept_[0]

        start = np.zeros(column_count, dtype), dtype(0)
        contenders = {"sgdjax": lambda o=objective, s=start, data=(x, y): sgdjax.minimize(o, s, data).params}
        target = compute_loss(*fit_peer("newton-cholesky", 1e-8)) * (1 + 1e-6)
        # Each solver uses the loosest tolerance that reaches the target.
        for solver in ("lbfgs", "newton-cholesky", "newton-cg"):
            tolerances = (tol for tol in 10.0 ** -np.arange(2, 9) if compute_loss(*fit_peer(solver, tol)) <= target)
            if tolerance := next(tolerances, None):
                contenders[solver] = lambda f=fit_peer, s=solver, t=tolerance: f(s, t)
        _, warm_seconds, results = time_contenders(contenders, repeats)
        assert compute_loss(*results["sgdjax"]) <= target
        sgdjax_seconds = warm_seconds.pop("sgdjax")
        fastest_solver = min(warm_seconds, key=warm_seconds.get)
        name = f"{row_count:,} x {column_count}, {np.dtype(dtype)}"
        print_row(
            name,
            f"{1e3 * sgdjax_seconds:.0f}",
            f"{1e3 * warm_seconds[fastest_solver]:.0f} ({fastest_solver})",
            f"{warm_seconds[fastest_solver] / sgdjax_seconds:.2f}",
        )


def time_profiles(repeats):
    import lmfit

    def predict(w, t, xp=jnp):
        return sum(w[i] * xp.exp(-w[i + 1] * t) for i in range(0, len(w), 2))

    print_header("95% profile intervals", "First call, ms", "Warm, ms", "lmfit's conf_interval, ms", "ratio, warm")
    for truth, row_count in [([3, 0.7], 50), ([3, 0.3, 5, 3], 200), ([3, 0.3, 5, 3], 5000)]:
        t = np.linspace(0, 6, row_count)
        data = t, predict(truth, t, np) + np.random.default_rng(0).normal(0, 0.05, row_count)
        objective = sgdjax.LeastSquares(predict)
        params = sgdjax.minimize(objective, np.array(truth, float), data).params
        start = lmfit.create_params(**{f"w{index}": value for index, value in enumerate(params)})
        minimizer = lmfit.Minimizer(lambda p, t, y: predict([*p.valuesdict().values()], t, np) - y, start, data)
        contenders = {
            "sgdjax": functools.partial(sgdjax.compute_profile_interval, objective, params, data),
            "lmfit": functools.partial(lmfit.conf_interval, minimizer, minimizer.minimize(), sigmas=[0.95]),
        }
        first, warm, results = time_contenders(contenders, repeats)
        expected = [[points[end][1] for points in results["lmfit"].values()] for end in (0, 2)]
        np.testing.assert_allclose(results["sgdjax"], expected, rtol=1e-3)
        times = [f"{1e3 * seconds:.0f}" for seconds in (first["sgdjax"], warm["sgdjax"], warm["lmfit"])]
        print_row(f"{len(truth)} parameters, {row_count:,} rows", *times, f"{warm['lmfit'] / warm['sgdjax']:.1f}")


def measure_memory(_):
    def compute_loss(w, row):
        state = jax.lax.scan(lambda y, _: (y + jnp.sin(y * w[:40]) @ w[40:] / 150, None), row[0], length=150)[0]
        return (state - row[1]) ** 2

    run = jax.jit(lambda data: sgdjax.minimize(compute_loss, jnp.ones(80), data).params)
    scratch_bytes = run.lower((jnp.zeros(1500), jnp.zeros(1500))).compile().memory_analysis().temp_size_in_bytes
    print(f"Scratch memory for 80 parameters, 1,500 rows and an inner scan of 150 steps: {scratch_bytes / 1e9:.2f} GB")


def main():
    sections = dict(
        first=time_first_calls,
        warm=time_warm_calls,
        curves=time_curves,
        classes=time_classes,
        logistic=time_logistic,
        profile=time_profiles,
        memory=measure_memory,
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=sections, nargs="*", default=sections)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--first", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first:
        return print_first_call(*options.first)
    warnings.simplefilter("ignore")
    print_machine_info()
    for name in options.only:
        sections[name](options.repeats)
        print()


if __name__ == "__main__":
    main()
