"""The Hock-Schittkowski problems that each method solves with its defaults: `python -m benchmarks.constraints`."""

import contextlib
import functools
import warnings

import jax
import numpy as np
import scipy.optimize

from benchmarks.case import OURS
from benchmarks.hock_schittkowski import PROBLEMS


def ours(problem):
    result = problem.solve()
    return np.asarray(result.x), bool(result.success)


def by_scipy(method, problem):
    """With exact first derivatives."""

    def compiled(function):
        function = jax.jit(function)
        return lambda x: np.array(function(x))

    rows = {
        name: functools.partial(problem.rows, kind)
        for name, kind in (("eq", "equalities"), ("ineq", "inequalities"))
        if getattr(problem, kind)
    }
    # trust-constr leaves the bounds, and raises when the function is NaN there.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError):
        result = scipy.optimize.minimize(
            compiled(problem.value),
            np.clip(problem.start, *problem.bounds),
            jac=compiled(jax.grad(problem.value)),
            method=method,
            bounds=scipy.optimize.Bounds(*problem.bounds),
            constraints=[
                {"type": name, "fun": compiled(f), "jac": compiled(jax.jacfwd(f))} for name, f in rows.items()
            ],
        )
        return result.x, result.success
    return np.array(problem.start, float), False


METHODS = {OURS: ours} | {name: functools.partial(by_scipy, name) for name in ("SLSQP", "trust-constr")}


def is_solved(problem, x, success):
    near = problem.value(x) <= problem.optimum + 1e-5 * max(1, abs(problem.optimum))
    return bool(success and near and problem.violation(x) <= 1e-6)


def main():
    jax.config.update("jax_enable_x64", True)
    print(f"| Method | Solved, of {len(PROBLEMS)} | Missed |\n| --- | --- | --- |")
    for name, method in METHODS.items():
        missed = [number for number, problem in PROBLEMS.items() if not is_solved(problem, *method(problem))]
        print(f"| {name} | {len(PROBLEMS) - len(missed)} | {', '.join(map(str, missed))} |")


if __name__ == "__main__":
    main()
