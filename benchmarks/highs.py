"""Where HiGHS is the better tool: `python -m benchmarks.highs [folder of MIPLIB files]`.

It times linear programs of growing size and, given the folder, integer programs under a time limit.
"""

import functools
import statistics
import sys
import time
from pathlib import Path

import jax
import numpy as np
import scipy.sparse

import jaxopt_lab as jl
from benchmarks.measure import timed
from benchmarks.mps import quiet_highs, read_mps
from benchmarks.report import duration

SECONDS = 60


def packing(n, sparse, count):
    """Programs that minimize c'x with Ax <= b and x >= 0, for n / 2 rows. A sparse column has four entries."""
    rng, m = np.random.default_rng(n), n // 2
    A = rng.uniform(0.1, 1, (count, m, n))
    if sparse:
        A *= rng.permuted(np.broadcast_to(np.arange(m)[:, None] < 4, A.shape), axis=1)
    return -rng.uniform(1, 2, (count, n)), A, A.sum(axis=2) * rng.uniform(0.2, 0.4, (count, m)) + 0.1


def by_highs(method, programs):
    solver, (m, n) = quiet_highs(), programs[1].shape[1:]
    solver.setOptionValue("solver", method)
    solver.setOptionValue("presolve", "off")
    limits, whole = (np.zeros(n), np.full(n, np.inf), np.full(m, -np.inf)), np.zeros(n, np.int32)
    programs = [(c, scipy.sparse.csc_array(A), b) for c, A, b in zip(*programs)]

    def solve(c, A, b):
        solver.passModel(n, m, A.nnz, 1, 1, 0.0, c, *limits, b, A.indptr, A.indices, A.data, whole)
        solver.run()
        return solver.getObjectiveValue()

    return lambda: [solve(*program) for program in programs]


def warm(call):
    answer = call()
    return statistics.median(timed(call)[0] for _ in range(3)), answer


def crossover():
    print(
        "| Variables | Dense: alone | In a batch | HiGHS | Sparse: alone | In a batch | HiGHS |\n" + "| --- " * 7 + "|"
    )
    solve = jax.jit(lambda c, A, b: jl.linprog(c, A_ub=A, b_ub=b))
    for n in (10, 30, 60, 100, 150, 300, 1000):
        cells, count = [], min(max(10**6 // n**2, 2), 500)
        for sparse in (False, True):
            programs = packing(n, sparse, count)
            alone, _ = warm(lambda programs=programs: [solve(*program).value for program in zip(*programs)])
            batched, results = warm(functools.partial(jax.jit(jax.vmap(solve)), *programs))
            theirs, expected = min(warm(by_highs(method, programs)) for method in ("simplex", "ipm"))
            np.testing.assert_allclose(results.check().value, expected, rtol=1e-6)
            cells += [duration(seconds / count) for seconds in (alone, batched, theirs)]
        print(f"| {n} | {' | '.join(cells)} |", flush=True)


def integer_programs(folder):
    print("\n| Problem | Status | Best | Bound | Nodes | Time | HiGHS: optimum | Time |\n" + "| --- " * 8 + "|")
    for path in sorted(folder.glob("*.mps")):
        seconds, result = timed(functools.partial(jl.linprog, **read_mps(path), time_limit=SECONDS))
        solver, start = quiet_highs(), time.perf_counter()
        solver.setOptionValue("mip_rel_gap", 0)
        solver.readModel(str(path))
        solver.run()
        print(
            f"| {path.stem} | {jl.Status(int(result.status)).name} | {result.value:.8g} | {result.bound:.8g} | "
            f"{result.num_steps} | {seconds:.1f} s | {solver.getObjectiveValue():.8g} | "
            f"{time.perf_counter() - start:.2f} s |",
            flush=True,
        )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    crossover()
    for folder in sys.argv[1:]:
        integer_programs(Path(folder))
