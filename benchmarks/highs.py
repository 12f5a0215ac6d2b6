"""Where HiGHS is the better tool: `python -m benchmarks.highs [folder of MIPLIB files]`.

It times single linear programs of growing size and, given the folder, integer programs under a time limit.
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

SECONDS = 60


def packing(n, sparse):
    """Minimize c'x with Ax <= b and x >= 0, for n / 2 rows. A sparse column has four entries."""
    rng, m = np.random.default_rng(n), n // 2
    A = rng.uniform(0.1, 1, (m, n))
    if sparse:
        A *= rng.permuted(np.broadcast_to(np.arange(m)[:, None] < 4, A.shape), axis=0)
    return -rng.uniform(1, 2, n), A, A.sum(axis=1) * rng.uniform(0.2, 0.4, m) + 0.1


def by_highs(method, c, A, b):
    solver, A, (m, n) = quiet_highs(), scipy.sparse.csc_array(A), A.shape
    solver.setOptionValue("solver", method)
    solver.setOptionValue("presolve", "off")
    limits = np.zeros(n), np.full(n, np.inf), np.full(m, -np.inf), b

    def solve():
        solver.passModel(n, m, A.nnz, 1, 1, 0.0, c, *limits, A.indptr, A.indices, A.data, np.zeros(n, np.int32))
        solver.run()
        return solver.getObjectiveValue()

    return solve


def warm(call):
    answer = call()
    return statistics.median(timed(call)[0] for _ in range(3)), float(answer)


def crossover():
    print("| Variables | Dense: ours | HiGHS | Sparse: ours | HiGHS |\n| --- | --- | --- | --- | --- |")
    for n in (10, 30, 100, 300, 1000, 3000):
        cells = []
        for sparse in (False, True):
            c, A, b = packing(n, sparse)
            ours, value = warm(lambda c=c, A=A, b=b: jl.linprog(c, A_ub=A, b_ub=b).check().value)
            theirs, expected = min(map(warm, map(functools.partial(by_highs, c=c, A=A, b=b), ("simplex", "ipm"))))
            np.testing.assert_allclose(value, expected, rtol=1e-6)
            cells += [f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.2f} s" for seconds in (ours, theirs)]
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
