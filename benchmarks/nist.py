"""NIST's Statistical Reference Datasets for linear and nonlinear regression."""

import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

_NAMES = (
    "Misra1a Chwirut2 Chwirut1 Lanczos3 Gauss1 Gauss2 DanWood Misra1b Kirby2 Hahn1 Nelson MGH17 Lanczos1 Lanczos2 "
    "Gauss3 Misra1c Misra1d Roszman1 ENSO MGH09 Thurber BoxBOD Rat42 MGH10 Eckerle4 Rat43 Bennett5"
)
NONLINEAR = _NAMES.split()


class Nonlinear(NamedTuple):
    residual: object
    starts: np.ndarray
    answer: np.ndarray
    standard_errors: np.ndarray


def _read(path, parameter):
    lines = path.read_text().splitlines()
    table = [line.replace("=", "").split()[1:] for line in lines[:60] if re.match(parameter, line)]
    return "\n".join(lines[:60]), np.array(table, float), np.loadtxt(lines[60:])


def linear(data_dir, name):
    """The design matrix, the response and the certified coefficients."""
    _, table, data = _read(data_dir / "nist_lls" / f"{name}.dat", r"\s*B\d+ ")
    y, x = data[:, 0], data[:, 1:]
    if name == "Longley":
        return np.c_[np.ones(len(y)), x], y, table[:, 0]
    return x if name.startswith("NoInt") else np.vander(x[:, 0], len(table), increasing=True), y, table[:, 0]


def nonlinear(data_dir, name):
    header, table, data = _read(data_dir / "nist_nls" / f"{name}.dat", r"\s*b\d+ =")
    formula = re.search(r"^\s*(?:log\[y\]|y)\s*=(.*?)\+\s*e\s*$", header[header.index("Model:") :], re.S | re.M)[1]
    formula = " ".join(formula.translate(str.maketrans("[]", "()")).split())

    def residual(b):
        y, *x = data.copy().T
        names = {name: getattr(jnp, name) for name in ("exp", "cos", "sin", "arctan", "pi")}
        names |= {"x": x[0], "x1": x[0], "x2": x[-1]} | {f"b{i + 1}": b[i] for i in range(len(b))}
        return eval(formula, names) - (np.log(y) if name == "Nelson" else y)

    return Nonlinear(residual, table[:, :2].T, table[:, 2], table[:, 3])


def digits(found, certified):
    """The correct digits of the worst entry."""
    return -np.log10(np.max(np.abs(np.asarray(found) / certified - 1)) + 1e-17)
