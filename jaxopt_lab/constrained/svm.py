"""`jl.svm`: soft-margin support vector machines, through their Lagrangian dual."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.constrained import dual, kernels
from jaxopt_lab.constrained.dual import Dual
from jaxopt_lab.constrained.kernels import Gram, Kernel
from jaxopt_lab.constrained.machine import SVMResult, class_pairs, read_rows
from jaxopt_lab.core.arrays import epsilon, pick, ratio
from jaxopt_lab.core.compiling import jit_by_type
from jaxopt_lab.core.implicit import Linear, Optimality, constant, with_derivatives
from jaxopt_lab.core.inputs import as_args, as_array, as_real, is_traced, require_choice, require_count, restored
from jaxopt_lab.core.loop import Controls, is_solved, non_negative
from jaxopt_lab.core.precision import matmul
from jaxopt_lab.core.result import History, Result
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.staging import stage
from jaxopt_lab.core.tiles import tile_size, tiled
from jaxopt_lab.linear.recurrence import cg_controls, conjugate_gradient

_MAX_MULTIPLIERS = 2**26


class SVMState(NamedTuple):
    x: Array


def svm(
    X: Any,
    y: Any,
    C: Any = 1.0,
    *,
    kernel: Any = "rbf",
    gamma: Any = None,
    degree: int = 3,
    coef0: Any = 0.0,
    args: Any = (),
    weights: Any = None,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | str = False,
    progress: bool = False,
    state: SVMState | None = None,
) -> SVMResult:
    """Fit a classifier that minimizes `|w|^2 / 2 + C sum(max(0, 1 - y (w'phi(x) + b)))`.

    Args:
        X: An array (samples, features). For the kernel "precomputed", the kernel matrix.
        y: Labels of any kind. With more than two, a machine is fitted to each pair. Traced labels must be
            two classes: 1 for the later, and 0 or -1 for the earlier.
        C: The price of a violated margin. An array is a batch of fits, which share the kernel matrix.
        kernel: "rbf" for `exp(-gamma |a - b|^2)`, "linear", "poly" for `(gamma a'b + coef0)^degree`, "precomputed",
            or a positive semidefinite function `kernel(a, b, *args)` of two rows.
        gamma: By default `1 / (features * X.var())`.
        weights: Each sample's factor on C.
        tol: The bound on `error`, the most by which two samples disagree on the intercept, in units of the
            margin. By default 1e-4 in float32 and 1e-7 in float64, or what rounding allows.
        max_steps: By default 20,000. A step optimizes a block of samples.

    `history`, `progress` and `state` are as for every iterative call.

    Examples:
        >>> import jaxopt_lab as jl
        >>> fit = jl.svm([[0, 0], [1, 0], [3, 0], [4, 1]], ["a", "a", "b", "b"], 10, kernel="linear")
        >>> print(fit.coef.round(3) + 0, fit.intercept.round(3), fit.support, fit.predict([[2.5, 0]]))
        [1. 0.] -2.0 [1 2] ['b']
    """
    X = read_rows(X)
    n, dtype, eps = len(X), X.dtype, epsilon(X.dtype)
    classes, codes = _read_labels(y, n)
    C, weights = (
        _positive("C", C, dtype),
        np.ones(n, dtype) if weights is None else _positive("weights", weights, dtype),
    )
    if weights.shape != (n,):
        raise ValueError(f"weights must have one entry for each of the {n} samples, but has shape {weights.shape}.")
    if not is_traced(C) and not np.all(np.asarray(C) > 0):
        raise ValueError(f"C must be above zero, but got {C}.")
    if not any(map(is_traced, (weights, codes))) and not np.all(np.bincount(codes, np.asarray(weights)) > 0):
        raise ValueError("weights leave a class with no samples.")
    if n * len(classes) * (len(classes) - 1) // 2 > _MAX_MULTIPLIERS:
        raise ValueError(
            f"y has {len(classes)} classes, but samples times pairs of classes may be up to {_MAX_MULTIPLIERS}."
        )
    tols: dict[str, Any] = {"default_tol": dual.default_tol(eps), "floor_tol": dual.floor_tol(eps)}
    controls = Controls.of(tol, max_steps, history, progress, dtype=dtype, default_steps=20_000, **tols)
    kernel = _read_kernel(kernel, gamma, degree, coef0, as_args(args), X)
    fit = _fit(kernel, X, codes, C, weights, state, controls.testing_each_trip(), len(classes))
    return dataclasses.replace(fit, classes=classes)


def _positive(name: str, value: Any, dtype: Any) -> Any:
    array = as_real(name, value).astype(dtype)
    if not is_traced(array) and not np.all((np.asarray(array) >= 0) & np.isfinite(array)):
        raise ValueError(f"{name} must be finite and not negative.")
    return array


def _read_labels(y: Any, n: int) -> tuple[tuple[Any, ...], Any]:
    """The classes, and each sample's index among them. It is -1 for a traced label that is in neither."""
    traced, masked = any(map(is_traced, jax.tree.leaves(y))), np.ma.isMaskedArray(y) and np.ma.is_masked(y)
    try:
        y = as_array("y", y) if traced else np.asarray(y)
    except ValueError as error:
        raise TypeError(f"y must be a vector of labels: {error}") from None
    if y.shape not in ((n,), (n, 1)):
        raise ValueError(f"y must have one label for each of the {n} samples, but has shape {y.shape}.")
    y = y.ravel()
    if traced:
        return (-1, 1), jnp.where(y == 1, 1, jnp.where((y == 0) | (y + 1 == 0), 0, -1)).astype(np.int32)
    if masked or any(label is None or str(label) in ("nan", "<NA>", "NaT") for label in set(y.tolist())):
        raise ValueError("y has missing labels.")
    try:
        classes, codes = np.unique(y, return_inverse=True)
    except TypeError as error:
        raise TypeError(f"y must hold labels of one kind, which can be sorted: {error}") from None
    if len(classes) < 2:
        raise ValueError(f"y must hold at least two classes, but holds only {classes}.")
    return tuple(classes.tolist()), codes.astype(np.int32)


def _read_kernel(kernel: Any, gamma: Any, degree: int, coef0: Any, args: tuple[Any, ...], X: Any) -> Kernel:
    require_count("degree", degree, 1)
    if isinstance(gamma, str):
        raise TypeError(f"gamma must be a number, but got {gamma!r}. The default is what scikit-learn calls 'scale'.")
    numbers = (
        None if gamma is None else _positive("gamma", non_negative("gamma", gamma), X.dtype),
        _positive("coef0", non_negative("coef0", coef0), X.dtype),
    )
    if not callable(kernel):
        require_choice("kernel", kernel, kernels.NAMES)
        if kernel == "precomputed" and X.shape[0] != X.shape[1]:
            raise ValueError(f"For a precomputed kernel X must be square, but has shape {X.shape}.")
        return Kernel(None, *numbers, None, kernel, degree)
    row = jax.ShapeDtypeStruct(X.shape[1:], X.dtype)
    function = stage(_of_pair, (row, row), (kernel, args))
    if getattr(function.program.output, "shape", None) != ():
        raise TypeError(f"kernel must take two rows and return one number, but returns {function.program.output}.")
    return Kernel(None, *numbers, function, "function", degree)


def _of_pair(pair: tuple[Array, Array], kernel: Any, args: tuple[Any, ...]) -> Array:
    return kernel(*pair, *args)


@functools.partial(jit_by_type, static_argnums=7)
def _fit(
    kernel: Kernel, X: Array, codes: Array, C: Array, weights: Array, state: Any, controls: Controls, classes: int
) -> SVMResult:
    centre = constant(jnp.mean(X, axis=0)) if kernel.name in ("linear", "rbf") else jnp.zeros((), X.dtype)
    gamma = ratio(1, X.shape[1] * jnp.var(X), 1) if kernel.gamma is None else kernel.gamma
    gram = Gram(dataclasses.replace(kernel, centre=centre, gamma=gamma), X)
    kept = constant(gram).kept(controls.schedule)
    earlier, later = class_pairs(classes)[..., None]
    signs = pick(codes < 0, jnp.nan, (codes == later).astype(X.dtype) - (codes == earlier))
    if state is not None:
        state = restored(state, SVMState(jnp.zeros((*C.shape, *signs.shape[classes == 2 :]), X.dtype))).x

    def fit_pairs(C: Array, start: Array | None) -> SVMResult:
        fit = functools.partial(_fit_pair, gram, kept, C * weights, controls)
        return fit(signs[0], start) if classes == 2 else _joined(jax.vmap(fit)(signs, start))

    for _ in C.shape:
        fit_pairs = jax.vmap(fit_pairs)
    result = fit_pairs(C, state)
    coef = matmul(result.dual_coef, X - centre) if kernel.name == "linear" else None
    return dataclasses.replace(
        result,
        coef=coef,
        intercept=result.offset if coef is None else result.offset - matmul(coef, centre),
        rows=X[:, :0] if kernel.name == "precomputed" else X,
        kernel=gram.kernel,
    )


def _joined(pairs: SVMResult) -> SVMResult:
    """One verdict for the machines of all pairs."""
    history = pairs.history
    if history is not None:
        rows = jnp.arange(history.value.shape[1])

        def held(records: Array) -> Array:
            """A machine that ends early keeps its last entry."""
            entries = jax.vmap(lambda entries, last: entries[jnp.minimum(rows, last)], out_axes=1)(
                records, pairs.num_steps
            )
            return pick(jnp.expand_dims(rows <= pairs.num_steps.max(), range(1, entries.ndim)), entries, jnp.nan)

        history = jax.tree.map(held, history)
        history = History(history.value.sum(axis=1), history.error.max(axis=1), history.x)
    worst: dict[str, Any] = {name: jnp.max(getattr(pairs, name)) for name in ("error", "status", "num_steps")}
    return dataclasses.replace(
        pairs, value=pairs.value.sum(), num_evals=pairs.num_evals.sum(), history=history, **worst
    )


class _Problem(NamedTuple):
    gram: Gram
    dual: Dual
    at_limit: Array
    free: Array
    # Where no sample is free, the two whose slopes bracket the intercept.
    witnesses: Array

    def beta(self, unknowns: Array) -> Array:
        """On the face, and with a sum of zero."""
        beta = pick(self.free, unknowns, pick(self.at_limit, self.dual.signs * self.dual.limits, 0))
        return beta - pick(self.free, jnp.sum(beta) / jnp.maximum(jnp.sum(self.free), 1), 0)

    def offset(self, slopes: Array) -> Array:
        return jnp.sum(pick(self.witnesses, slopes, 0)) / jnp.maximum(jnp.sum(self.witnesses), 1)


def _fit_pair(
    gram: Gram, kept: Gram, limits: Array, controls: Controls, signs: Array, start: Array | None
) -> SVMResult:
    problem, schedule = Dual(signs, limits), controls.schedule
    tile = tile_size(2**12 * len(signs) * 2**4, schedule)
    result, slopes = tiled(_run, tile)(constant((kept, problem, start, controls)))
    solved, beta = is_solved(result, dual.floor_tol(epsilon(limits.dtype))), signs * result.x

    at_limit = (result.x > 0) & (result.x >= limits)
    free, (lower, upper) = (result.x > 0) & ~at_limit, problem.box
    ends = jnp.argmax(pick(beta < upper, slopes, -jnp.inf)), jnp.argmin(pick(beta > lower, slopes, jnp.inf))
    index = jnp.arange(len(beta))
    face = _Problem(gram, problem, at_limit, free, pick(jnp.any(free), free, (index == ends[0]) | (index == ends[1])))
    rule = Optimality(functools.partial(_conditions, schedule), functools.partial(_solve_conditions, schedule))
    _, value, (beta, offset) = with_derivatives(rule, (beta, result.value, (beta, face.offset(slopes))), solved, face)
    changed = {"x": signs * beta + 0, "value": value, "state": SVMState(result.x)}
    return SVMResult(**vars(result) | changed, dual_coef=beta, offset=offset)


def _run(operands: Any) -> tuple[Result, Array]:
    return dual.solve(*operands)


def _conditions(schedule: Schedule, unknowns: Array, problem: _Problem) -> tuple[Array, Array, Any]:
    beta, signs = problem.beta(unknowns), problem.dual.signs
    slopes = signs - problem.gram.times(beta, schedule)
    offset = problem.offset(slopes)
    return pick(problem.free, offset - slopes, 0), matmul(beta, signs + slopes) / 2, (beta, offset)


def _solve_conditions(
    schedule: Schedule, product: Linear, rhs: Array, _: Array, problem: _Problem
) -> tuple[Array, Array]:
    """By CG on the free samples. Its matrix is singular along a common shift of them, which `beta` removes."""
    rhs = pick(problem.free, rhs - problem.offset(rhs), 0)
    controls = dataclasses.replace(cg_controls(len(rhs), rhs.dtype), schedule=schedule)
    result = conjugate_gradient(
        lambda v: product(v) + pick(problem.free, problem.offset(v), 0), rhs, None, None, controls
    )
    return result.x, result.success
