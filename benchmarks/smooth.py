"""Small smooth problems in float64: thousands from random starts, and the first call of one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_lab as jl
from benchmarks.case import Case

GRADIENT = 1e-5
MAX_STEPS = 2000
TOLS = (1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-12)
# (function, starts, variables)
SIZES = {
    "cpu": [("Rosenbrock", 4096, 8), ("logistic", 4096, 12)],
    "odd": [("Rosenbrock", 4001, 11), ("logistic", 4111, 9)],
    "gpu": [("Rosenbrock", 1_000_000, 8), ("logistic", 200_000, 12)],
    "tiny": [],
}


def rosenbrock(x, _):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def logistic(w, data):
    X, y = data
    return jnp.sum(jax.nn.softplus(-y * (X @ w))) + w @ w / 2


def make(function, count, n):
    rng = np.random.default_rng(0)
    starts = jnp.asarray(rng.normal(size=(count, n)) if count else np.zeros(n))
    if function == "Rosenbrock":
        return rosenbrock, starts, None
    X = rng.normal(size=(100, n))
    y = np.sign(X @ rng.normal(size=n) + 2 * rng.normal(size=len(X)))
    return logistic, starts, (jnp.asarray(X), jnp.asarray(y))


def as_called(solve, problem, jit):
    f, starts, data = problem
    solve = functools.partial(solve, f)
    solve = jax.vmap(solve, (0, None)) if starts.ndim == 2 else solve
    return functools.partial(jax.jit(solve) if jit else solve, starts, data)


def ours(solver, jit, problem, **options):
    yield "", as_called(lambda f, x, data: jl.minimize(f, x, solver, args=(data,), **options).x, problem, jit)


def optimistix(method, jit, problem, tols=None):
    import optimistix as optx

    def solve(tol, f, x, data):
        return optx.minimise(f, getattr(optx, method)(tol, tol), x, data, max_steps=MAX_STEPS, throw=False).value

    # A second setting would find the first one's code compiled, so a first call is given one that passes.
    for tol in tols or (TOLS if problem[1].ndim == 2 else (1e-9,)):
        yield f"tol {tol:g}", as_called(functools.partial(solve, tol), problem, jit)


def optax_lbfgs(problem, gtol=GRADIENT):
    def solve(f, x, data):
        optimizer, objective = optax.lbfgs(), lambda x: f(x, data)
        value_and_grad = optax.value_and_grad_from_state(objective)

        def step(carry):
            x, state = carry
            value, gradient = value_and_grad(x, state=state)
            updates, state = optimizer.update(gradient, state, x, value=value, grad=gradient, value_fn=objective)
            return optax.apply_updates(x, updates), state

        def running(carry):
            count, gradient = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
            return (count == 0) | (count < MAX_STEPS) & (jnp.linalg.norm(gradient) >= gtol)

        return jax.lax.while_loop(running, step, (x, optimizer.init(x)))[0]

    yield "", as_called(solve, problem, jit=True)


def accurate(problem, x):
    f, _, data = problem
    gradients = np.asarray(jax.vmap(jax.grad(f), (0, None))(np.atleast_2d(x), data))
    return np.mean(np.linalg.norm(gradients, axis=1) < GRADIENT) >= 0.999


def agree(x, other):
    # The Rosenbrock function has a second minimum, and from some starts methods part ways.
    return np.mean(np.abs(x - other).max(axis=-1) < 1e-3) >= 0.6


def cases(sizes):
    for function, count, n in SIZES[sizes]:
        yield Case(
            "bfgs",
            f"{count} BFGS solves, {function}, {n} variables",
            functools.partial(make, function, count, n),
            functools.partial(ours, jl.BFGS(), True),
            {
                "Optimistix BFGS": functools.partial(optimistix, "BFGS", True),
                "Optimistix L-BFGS": functools.partial(optimistix, "LBFGS", True),
                "optax L-BFGS": optax_lbfgs,
            },
            accurate,
            agree,
            target=2,
            extras={"jaxopt_lab, gtol=1e-5": functools.partial(ours, jl.BFGS(), True, gtol=GRADIENT)},
            float64=True,
        )
    for jit in (False, True) if sizes in ("cpu", "gpu") else ():
        yield Case(
            "first",
            f"First L-BFGS call, 10 variables, {'under jit' if jit else 'eager'}",
            functools.partial(make, "Rosenbrock", 0, 10),
            functools.partial(ours, jl.LBFGS(), jit),
            {"Optimistix L-BFGS": functools.partial(optimistix, "LBFGS", jit), "optax L-BFGS": optax_lbfgs},
            accurate,
            agree,
            target=1,
            float64=True,
            first_call=True,
        )
