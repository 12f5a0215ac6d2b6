"""The correct digits on NIST's Statistical Reference Datasets for regression, in float64."""

import argparse
import warnings
from pathlib import Path

import jax
import numpy as np
import scipy.optimize

import jaxopt_lab as jl
from benchmarks import nist


def by_scipy(residual, start):
    with warnings.catch_warnings(action="ignore"):
        return scipy.optimize.least_squares(jax.jit(residual), start, jax.jit(jax.jacfwd(residual))).x


def by_qr(A, y):
    orthogonal, upper = np.linalg.qr(A)
    return np.linalg.solve(upper, orthogonal.T @ y)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.certified", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds nist_lls and nist_nls")
    data = parser.parse_args().data
    print("| Linear set | jaxopt_lab | NumPy QR | NumPy lstsq |\n| --- | --- | --- | --- |")
    for path in sorted((data / "nist_lls").glob("*.dat")):
        A, y, certified = nist.linear(data, path.stem)
        answers = jl.lstsq(A, y).check().x, by_qr(A, y), np.linalg.lstsq(A, y)[0]
        print(f"| {path.stem} | {' | '.join(f'{np.clip(nist.digits(x, certified), 0, 15):.1f}' for x in answers)} |")

    ours, scipys, errors = [], [], {}
    for name in nist.NONLINEAR:
        problem = nist.nonlinear(data, name)
        for start in problem.starts:
            result = jl.least_squares(problem.residual, start).check()
            ours.append(nist.digits(result.x, problem.answer))
            scipys.append(nist.digits(by_scipy(problem.residual, start), problem.answer))
            errors[name] = min(errors.get(name, 15), nist.digits(result.standard_errors, problem.standard_errors))
    print(f"\nNonlinear starts with 6 digits, of {len(ours)}: jaxopt_lab {sum(np.array(ours) >= 6)}", end="")
    print(f" (least {min(ours):.1f}), SciPy's defaults {sum(np.array(scipys) >= 6)}")
    print("Least digits in standard errors:", *(f"{n} {errors[n]:.1f}" for n in sorted(errors, key=errors.get)[:2]))


if __name__ == "__main__":
    with jax.enable_x64(True):
        main()
