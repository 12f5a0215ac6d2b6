"""One ordinary problem for each public call, in any size, with the same work for a peer in JAX where there is one."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_lab as jl
from benchmarks import em, hmm

TOL = 1e-7
STEPS = 10


@dataclasses.dataclass(frozen=True)
class Call:
    make: Callable  # (rng, n) -> arguments
    ours: Callable
    # A tiny n, a large one, and one with ten times the work. None if the work is not in proportion to any size.
    sizes: tuple[int, int, int | None]
    peer: tuple[str, Callable] | None = None
    answer: Callable = lambda result: result.x
    on_host: bool = False
    float64: bool = True


def system(rng, n):
    return 3 * np.eye(n) + ((noise := rng.normal(size=(n, n))) + noise.T) / (2 * n) ** 0.5, rng.normal(size=n)


def table(rng, n):
    X = rng.normal(size=(n, 3 if n < 100 else 23))
    return X, X @ rng.normal(size=X.shape[1]) / 3 + rng.normal(size=n)


def vector(rng, n):
    return (rng.uniform(1, 2, n),)


def clusters(rng, n):
    centres = 4 * np.eye(3)
    return centres[np.arange(n) // 4 % 3] + rng.normal(size=(n, 3)), centres + 0.1


def program(rng, n):
    return *system(rng, 2 if n < 5 else 13), rng.normal(size=(n, 2 if n < 5 else 13)), np.ones(n)


def process(rng, n):
    return rng.uniform(size=(n, 3)), rng.integers(n, size=(n, 3))


def distances(rng, n):
    points = rng.uniform(size=(n, 2))
    return (np.linalg.norm(points[:, None] - points, axis=2),)


def misfit(w, data):
    return jnp.arcsinh(data[0] @ w) - jnp.arcsinh(data[1])


def loss(w, data):
    return jnp.mean(jnp.logaddexp(data[0] @ w - data[1], data[1] - data[0] @ w))


def gain(w, data):
    return -loss(w, data)


def cubic(x, a):
    return x**3 + x + 0.3 * jnp.roll(x, 1) - a


def scalar_cubic(x, a):
    return x**3 + x - jnp.mean(a)


def contraction(x, a):
    return jnp.cos(jnp.roll(x, 1)) * 0.9 + a


def ball(w, _):
    return w @ w - 0.01


def ripples(x, a):
    return jnp.sum((x - a) ** 2 - jnp.cos(5 * (x - a)))


def mismatches(bits, a):
    return bits @ (a - 1.5)


def zeros(X):
    return jnp.zeros(X.shape[1])


def optimistix(call, method, f, start, **options):
    def solve(*data):
        import optimistix as optx

        solver, args = getattr(optx, method)(TOL, TOL), data if len(data) > 1 else data[0]
        return getattr(optx, call)(f, solver, start(data[0]), args, throw=False, **options).value

    return f"Optimistix {method}", solve


def scanned(X, y):
    def step(carry, _):
        updates, state = optax.adam(0.1).update(jax.grad(loss)(carry[0], (X, y)), carry[1])
        return (carry[0] + updates, state), None

    return jax.lax.scan(step, (zeros(X), optax.adam(0.1).init(zeros(X))), length=STEPS)[0][0]


def qpax(P, q, G, h):
    import qpax

    return qpax.solve_qp(P, q, jnp.zeros((0, len(q))), jnp.zeros(0), G, h, solver_tol=TOL)[0]


def gaussians(means):
    weights, covariances = (array.astype(float) for array in em.start(means))
    return {"weights": weights, "means": means, "covariances": covariances}


def states(means):
    params = gaussians(means)
    return {"initial": params.pop("weights"), "transitions": np.eye(3) / 2 + 1 / 6, **params}


def gmmx(means):
    from gmmx import GaussianMixtureModelJax

    params = jax.tree.map(jnp.asarray, gaussians(means))
    return GaussianMixtureModelJax.from_squeezed(params["means"], params["covariances"], params["weights"])


def gmmx_fit(X, means):
    from gmmx import EMFitter

    return EMFitter(max_iter=STEPS, tol=0.0).fit(X, gmmx(means)).gmm.means.reshape(means.shape)


def dynamax_fit(X, means):
    model, params, properties = hmm.dynamax_model(jax.tree.map(jnp.asarray, states(means)))
    return model.fit_em(params, properties, X, num_iters=STEPS, verbose=False)[0].emissions.means


def dynamax_path(X, means):
    model, params, _ = hmm.dynamax_model(jax.tree.map(jnp.asarray, states(means)))
    return model.most_likely_states(params, X)


def fit(model, start):
    return lambda X, means: jl.em.fit(model, X, init=start(means), accelerate=False, tol=0, max_steps=STEPS)


def minimize(call, f, **options):
    return lambda X, y: call(f, np.zeros(X.shape[1]), args=((X, y),), tol=TOL, **options)


def preconditioned(build, *options):
    return Call(system, lambda A, b: jl.cg(A, b, preconditioner=build(A, *options)), SQUARE)


def by_optax(optimizer, X, y):
    def step(carry, _):
        value, gradient = jax.value_and_grad(f)(carry[0])
        updates, state = optimizer.update(gradient, carry[1], carry[0], value=value, grad=gradient, value_fn=f)
        return (carry[0] + updates, state), None

    f = functools.partial(loss, data=(X, y))
    return jax.lax.scan(step, (zeros(X), optimizer.init(zeros(X))), length=2 * STEPS)[0][0]


def interval_bound(node, a):
    middle, target = jnp.round(jnp.mean(node)), jnp.sum(a)
    return (jnp.clip(target, *node) - target) ** 2, middle, (middle - target) ** 2


def interval_halves(node, middle, _):
    children = jnp.array([[node[0], middle - 1], [middle + 1, node[1]]])
    return children, children[:, 0] <= children[:, 1]


def means_of(result):
    return result.x["means"]


def as_it_is(output):
    return output


MIXTURE, CHAIN, KEY = jl.em.GaussianMixture(3), jl.em.HMM(jl.em.Gaussian(), 3), np.zeros(2, np.uint32)
ROWS, SQUARE, LONG = (11, 20_003, 200_030), (3, 701, 2217), (3, 10_007, 100_070)
CLUSTERS = (36, 20_003, 200_030)
BFGS = optimistix("minimise", "BFGS", loss, zeros)
CALLS = {
    "cg": Call(system, jl.cg, SQUARE, ("jax.scipy", lambda A, b: jax.scipy.sparse.linalg.cg(A, b, tol=1e-10)[0])),
    "steepest_descent": Call(system, jl.steepest_descent, SQUARE),
    "cg, jacobi": preconditioned(jl.jacobi),
    "cg, block_jacobi": preconditioned(jl.block_jacobi, 2),
    "cg, nystrom": preconditioned(jl.nystrom, 2),
    "lstsq": Call(table, jl.lstsq, ROWS, ("jax.numpy", lambda X, y: jnp.linalg.lstsq(X, y)[0])),
    "minimize": Call(table, minimize(jl.minimize, loss), ROWS, BFGS),
    "maximize": Call(table, minimize(jl.maximize, gain), ROWS, BFGS),
    "minimize, constraints": Call(table, minimize(jl.minimize, loss, constraints=jl.Inequality(ball)), ROWS),
    "minimize, CMAES": Call(
        vector,
        lambda a: jl.minimize(ripples, np.zeros(len(a)), jl.CMAES(), args=(a,), key=KEY, max_steps=STEPS),
        (3, 37, None),
    ),
    "maximum_likelihood": Call(table, lambda X, y: jl.maximum_likelihood(gain, np.zeros(X.shape[1]), (X, y)), ROWS),
    "classify": Call(
        table, lambda X, y: jl.classify(loss, np.zeros(X.shape[1]), args=((X, y),)), ROWS, answer=lambda r: r.kind
    ),
    "least_squares": Call(
        table,
        minimize(jl.least_squares, misfit),
        ROWS,
        optimistix("least_squares", "LevenbergMarquardt", misfit, zeros),
    ),
    "root": Call(
        vector,
        lambda a: jl.root(cubic, a, args=(a,), tol=TOL),
        (3, 211, None),
        optimistix("root_find", "Newton", cubic, as_it_is),
    ),
    "root, bracket": Call(
        vector,
        lambda a: jl.root(scalar_cubic, bracket=(0, 2), args=(a,), tol=TOL),
        LONG,
        optimistix("root_find", "Bisection", scalar_cubic, lambda _: 1.0, options={"lower": 0, "upper": 2}),
    ),
    # Our error is a hundred times the last step or more, and the peer's is that step.
    "fixed_point": Call(
        vector,
        lambda a: jl.fixed_point(contraction, a, args=(a,), tol=100 * TOL),
        LONG,
        optimistix("fixed_point", "FixedPointIteration", contraction, as_it_is),
    ),
    "train": Call(
        table,
        lambda X, y: jl.train(loss, np.zeros(X.shape[1]), (X, y), jl.Adam(0.1), epochs=STEPS),
        ROWS,
        ("optax in a scan", scanned),
    ),
    "as_optax": Call(
        table,
        jax.jit(functools.partial(by_optax, jl.as_optax(jl.LBFGS()))),
        ROWS,
        ("optax L-BFGS", functools.partial(by_optax, optax.lbfgs())),
        as_it_is,
    ),
    "em.fit, mixture": Call(clusters, fit(MIXTURE, gaussians), CLUSTERS, ("gmmx", gmmx_fit), means_of, float64=False),
    "em.fit, HMM": Call(clusters, fit(CHAIN, states), CLUSTERS, ("dynamax", dynamax_fit), means_of),
    "em.fit, k-means": Call(clusters, fit(jl.em.KMeans(3), lambda m: {"means": m}), CLUSTERS, answer=means_of),
    "em.fit, pLSA": Call(
        lambda rng, n: (1.0 + rng.poisson(3, (n, 7)),),
        lambda counts: jl.em.fit(jl.em.PLSA(2), counts, tol=0, max_steps=STEPS),
        (5, 2003, 20_030),
    ),
    "em.select": Call(
        clusters, lambda X, _: jl.em.select(jl.em.GaussianMixture, X, [1, 2, 3]).bic, CLUSTERS, on_host=True
    ),
    "posterior": Call(
        clusters,
        lambda X, means: MIXTURE.posterior(gaussians(means), X),
        CLUSTERS,
        ("gmmx", lambda X, means: gmmx(means).predict_proba(X).reshape(len(X), 3)),
        as_it_is,
        float64=False,
    ),
    "viterbi": Call(
        clusters, lambda X, means: CHAIN.viterbi(states(means), X)[0], CLUSTERS, ("dynamax", dynamax_path), as_it_is
    ),
    "quadprog": Call(program, lambda P, q, G, h: jl.quadprog(P, q, A_ub=G, b_ub=h), (3, 307, 3070), ("qpax", qpax)),
    "linprog": Call(program, lambda _, c, G, h: jl.linprog(c, A_ub=G, b_ub=h, bounds=(-1, 1)), (3, 307, 3070)),
    "linprog, integers": Call(
        vector,
        lambda a: jl.linprog(-(a**2), A_ub=a[None], b_ub=[len(a) / 2], bounds=(0, 1), integrality=1),
        (3, 13, None),
        on_host=True,
    ),
    "branch_and_bound": Call(
        vector,
        lambda a: jl.branch_and_bound(interval_bound, interval_halves, np.array([0.0, 2 * len(a)]), args=(a,)),
        LONG,
        on_host=True,
    ),
    "svm": Call(lambda rng, n: (table(rng, n)[0], np.arange(n) % 2 == 0), jl.svm, (6, 701, 2217)),
    "dp.finite_horizon": Call(process, functools.partial(jl.dp.finite_horizon, horizon=STEPS), LONG),
    "dp.value_iteration": Call(process, functools.partial(jl.dp.value_iteration, discount=0.9), LONG),
    "dp.policy_iteration": Call(process, functools.partial(jl.dp.policy_iteration, discount=0.9), LONG),
    "dp.knapsack": Call(
        lambda rng, n: (rng.uniform(size=n), rng.integers(1, 9, n)),
        lambda values, weights: jl.dp.knapsack(values, weights, min(1001, 2 * len(values))),
        (3, 1009, 10_090),
    ),
    "dp.shortest_paths": Call(distances, jl.dp.shortest_paths, SQUARE),
    "dp.edit_distance": Call(lambda rng, n: tuple(rng.integers(4, size=(2, n))), jl.dp.edit_distance, SQUARE),
    "search": Call(
        vector, lambda a: jl.search(mismatches, jl.Bits(len(a)), args=(a,), key=KEY, max_steps=STEPS), (3, 211, 2110)
    ),
    "tsp": Call(distances, lambda lengths: jl.tsp(lengths, key=KEY, max_steps=STEPS), (5, 101, None)),
}
