"""Batches of dense linear and quadratic programs, each with a known solution."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lab as jl
from benchmarks.case import Case
from benchmarks.mps import quiet_highs

# (programs, variables, inequalities)
SIZES = {"cpu": [(2000, 20, 30)], "odd": [(1777, 23, 41)], "gpu": [(100_000, 20, 30)], "tiny": []}
ACCURACY = 1e-4


def make(count, n, m, quadratic):
    """(P, q, G, h), the solutions, and the derivative of each solution's sum in q. Half of a QP's rows are active."""
    rng = np.random.default_rng(0)
    root, G, x = rng.normal(size=(count, n, n)), rng.normal(size=(count, m, n)), rng.normal(size=(count, n))
    P = root @ root.mT / n + 0.1 * np.eye(n) if quadratic else np.zeros_like(root)
    active = min(m // 2, n - 1) if quadratic else n
    sizes = rng.uniform(0.1, 2, (count, m))
    y, slack = sizes * (np.arange(m) < active), sizes * (np.arange(m) >= active)
    q, h = -np.einsum("bij,bj->bi", P, x) - np.einsum("bi,bij->bj", y, G), np.einsum("bij,bj->bi", G, x) + slack
    kkt = np.block([[P, G[:, :active].mT], [G[:, :active], np.zeros((count, active, active))]])
    slopes = -np.linalg.solve(kkt, np.arange(n + active) < n)[:, :n]
    return tuple(map(jnp.asarray, (P, q, G, h))), x, slopes


def batched(solve, derivatives, problem):
    """The solutions or, with every derivative computed, those in q."""
    if not derivatives:
        return functools.partial(jax.jit(jax.vmap(solve)), *problem[0])
    gradients = jax.jit(jax.vmap(jax.grad(lambda *data: solve(*data).sum(), (0, 1, 2, 3))))
    return lambda: jax.block_until_ready(gradients(*problem[0]))[1]


def ours(quadratic, derivatives, problem):
    def solve(P, q, G, h):
        result = jl.quadprog(P, q, A_ub=G, b_ub=h) if quadratic else jl.linprog(q, A_ub=G, b_ub=h, bounds=None)
        return jnp.where(result.success, result.x, jnp.nan)

    yield "", batched(solve, derivatives, problem)


def qpax_batch(derivatives, problem):
    import qpax

    def solve(backend, tol, P, q, G, h):
        data = P, q, jnp.zeros((0, len(q))), jnp.zeros(0), G, h
        if derivatives:
            return qpax.solve_qp_primal(*data, backend=backend, solver_tol=tol, target_kappa=tol)
        return qpax.solve_qp(*data, backend=backend, solver_tol=tol)[0]

    for backend in "ei":
        for tol in (1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8):
            yield (
                f"backend {backend}, tol {tol:g}",
                batched(functools.partial(solve, backend, tol), derivatives, problem),
            )


def osqp_loop(problem):
    """One solver, set up once and given each program's numbers."""
    import osqp
    import scipy.sparse

    P, q, G, h = map(np.asarray, problem[0])
    columns, rows = np.tril_indices(q.shape[1])
    triangles, entries = np.ascontiguousarray(P[:, rows, columns]), G.mT.reshape(len(q), -1)

    def run(solver):
        def solve(i):
            solver.update(Px=triangles[i], Ax=entries[i], q=q[i], u=h[i])
            return solver.solve(raise_error=False).x.copy()

        return np.stack([solve(i) for i in range(len(q))])

    for tol in (1e-3, 1e-4, 1e-5, 1e-6):
        solver = osqp.OSQP()
        matrices = scipy.sparse.csc_matrix(np.triu(P[0])), scipy.sparse.csc_matrix(G[0])
        settings = {"eps_abs": tol, "eps_rel": tol, "polishing": True, "warm_starting": False, "verbose": False}
        solver.setup(matrices[0], q[0], matrices[1], np.full_like(h[0], -np.inf), h[0], **settings)
        yield f"tol {tol:g}, polished", functools.partial(run, solver)


def highs_loop(problem):
    _, c, G, h = map(np.asarray, problem[0])
    highs, (m, n) = quiet_highs(), G.shape[1:]
    # It finds nothing to remove from these programs, and takes time to look.
    highs.setOptionValue("presolve", "off")
    pattern = np.arange(0, m * n + 1, n, dtype=np.int32), np.tile(np.arange(n, dtype=np.int32), m)
    free, below, continuous = np.full(n, np.inf), np.full(m, -np.inf), np.zeros(n, np.int32)

    def solve(c, G, h):
        highs.passModel(n, m, m * n, 2, 1, 0.0, c, -free, free, below, h, *pattern, G.ravel(), continuous)
        highs.run()
        return highs.getSolution().col_value

    yield "simplex, no presolve", lambda: np.array([solve(*one) for one in zip(c, G, h)])


def close(answers, others, tol):
    return np.mean(np.abs(answers - others).max(axis=1) < tol) >= 0.99


def accurate(derivatives, problem, answers):
    return close(answers, problem[2 if derivatives else 1], 10 * ACCURACY if derivatives else ACCURACY)


def work(problem):
    """Each step reads the matrices, and forms and factors P + G'DG."""
    (P, _, G, _), (count, m, n) = problem[0], problem[0][2].shape
    steps = np.mean(batched(lambda P, q, G, h: jl.quadprog(P, q, A_ub=G, b_ub=h).num_steps, False, problem)())
    return steps * (P.nbytes + G.nbytes), steps * count * (m * n * n + n**3 / 3)


def cases(sizes):
    for count, n, m in SIZES[sizes]:
        for quadratic, derivatives in ((True, False), (True, True), (False, False)):
            peers = {"qpax": functools.partial(qpax_batch, derivatives)} if quadratic else {"HiGHS loop": highs_loop}
            is_main = quadratic and not derivatives
            yield Case(
                "programs",
                f"{count} {'QPs' if quadratic else 'LPs'}, n={n}, m={m}{', with derivatives' * derivatives}",
                functools.partial(make, count, n, m, quadratic),
                functools.partial(ours, quadratic, derivatives),
                peers | ({"OSQP loop": osqp_loop} if is_main and sizes != "gpu" else {}),
                functools.partial(accurate, derivatives),
                functools.partial(close, tol=20 * ACCURACY),
                target=3 if quadratic else 5,
                float64=True,
                work=work if is_main else None,
            )
