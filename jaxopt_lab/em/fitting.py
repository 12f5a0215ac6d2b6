"""`jl.em.fit`: the one EM loop, with its starts and restarts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core import fixed_point
from jaxopt_lab.core.arrays import epsilon, pick, select
from jaxopt_lab.core.fixed_point import FixedPointState
from jaxopt_lab.core.implicit import constant
from jaxopt_lab.core.inputs import require_count, restored
from jaxopt_lab.core.loop import Controls, is_solved
from jaxopt_lab.core.result import Result, Status
from jaxopt_lab.core.sharding import placed_by_compiler
from jaxopt_lab.core.tiles import tile_size, tiled, when
from jaxopt_lab.em import seeding
from jaxopt_lab.em.derivatives import differentiable
from jaxopt_lab.em.family import Params
from jaxopt_lab.em.mixture import Mixture, checked_key, total_log_prob
from jaxopt_lab.em.restarts import empty_components, race
from jaxopt_lab.em.result import FitResult
from jaxopt_lab.em.rows import Frame, Rows, checked_data, frame_of, origin_of, rows_at

_DEFAULT_RESTARTS = 4
# Components are compared on this many rows to see whether they coincide.
_WITNESS_ROWS = 8


def fit(
    model: Mixture,
    data: Any,
    *,
    key: Array | None = None,
    init: dict[str, Any] | None = None,
    weights: Any = None,
    restarts: int | None = None,
    accelerate: bool = True,
    tol: Any = None,
    max_steps: Any = None,
    history: bool | str = False,
    progress: bool = False,
    state: FixedPointState | None = None,
) -> FitResult:
    """Fit `model` to `data` by maximum likelihood, with the EM algorithm.

    A plain step finds the responsibilities `r_ij = weights_j p_j(x_i) / p(x_i)`, and then fits each component
    to the data weighted by them. Many datasets are `jl.batch` or `jax.vmap` of this function.

    Args:
        model: For example `GaussianMixture(3)`.
        data: An array (n,) or (n, d), or a DataFrame.
        key: The random key for the k-means++ starts. Without it the fit is deterministic.
        init: Starting values for any of the parameters.
        weights: How many times each row counts. A row of zero weight is ignored, even if it holds NaN.
        restarts: How many starts to run as one batch: by default 4, or 1 with `init`. The likeliest of the
            least degenerate fits is returned.
        accelerate: Extrapolate, keeping only the steps that do not lower the likelihood.
        tol: The bound on `error`, the estimated distance to the limit: of means in standard deviations,
            and of weights and variances relative to themselves. By default 1e-3 in float32 and 1e-6 in
            float64, or what rounding allows. Zero runs exactly `max_steps`.
        max_steps: By default 5,000. Zero scores the start.
        history: True records `value` and `error` at each step, and "x" the parameters too.
        progress: Show a progress bar.
        state: The `state` of an earlier result, to resume from.

    Example:
        >>> import jaxopt_lab as jl
        >>> result = jl.em.fit(jl.em.GaussianMixture(2), [-1, 0, 1, 9, 10, 11])
        >>> print(sorted(result.x["means"][:, 0].round(2).tolist()), f"{result.value:.3f}", result.success)
        [0.0, 10.0] -11.456 True

    Reference:
        Dempster, Laird and Rubin (1977), Maximum likelihood from incomplete data via the EM algorithm.
    """
    if not isinstance(model, Mixture):
        raise TypeError(f"model must be a model such as jl.em.GaussianMixture(3), but got {model!r}.")
    data, weights = checked_data(data, weights)
    given = {} if init is None else model.checked("init", init, data, partial=True)
    if restarts is None:
        restarts = 1 if given else _DEFAULT_RESTARTS
    require_count("restarts", restarts, 1)
    if state is not None or (restarts > 1 and len(given) == len(model.shapes(1))):
        restarts = 1  # they would all be the same run
    controls = Controls.of(
        tol,
        max_steps,
        history,
        progress,
        dtype=data.dtype,
        default_tol=fixed_point.default_tol(data.dtype),
        floor_tol=fixed_point.floor_tol(data.dtype),
        default_steps=5000,
    )
    key = None if key is None else checked_key(key)
    return _fit(model, data, weights, key, given, state, controls, restarts=restarts, accelerate=bool(accelerate))


class _Run(NamedTuple):
    model: Mixture
    rows: Rows
    frame: Frame
    controls: Controls
    draw: seeding.Draw
    start: Any  # some of the parameters, or a state


@functools.partial(jax.jit, static_argnames=("restarts", "accelerate"))
@placed_by_compiler
def _fit(
    model: Mixture,
    data: Array,
    weights: Array | None,
    key: Array | None,
    init: Params,
    state: Any,
    controls: Controls,
    *,
    restarts: int,
    accelerate: bool,
) -> FitResult:
    chex.assert_rank(data, 2)
    schedule, location = controls.schedule, model.family.location
    if state is not None:
        blank = {name: jnp.zeros(shape, data.dtype) for name, shape in model.shapes(data.shape[1]).items()}
        state = restored(state, fixed_point.first_state(blank))
        init = state.x
    init, state, controls = constant((init, state, controls))
    heaviest = 1 if weights is None else constant(jnp.max(weights))
    raw = model.cut(*constant((data, None if weights is None else weights / heaviest)), schedule)
    # Far from zero, a mean would be too coarse to take EM's small steps. So the fit runs about a nearer origin.
    origin = origin_of(raw) if location else jnp.zeros(data.shape[1], data.dtype)
    rows = raw._replace(x=raw.x - origin[:, None])
    frame = frame_of(rows)

    def moved(params: Params, offset: Array) -> Params:
        return {name: value + offset if name == location else value for name, value in params.items()}

    start = moved(init, -origin) if state is None else state._replace(x=moved(init, -origin))
    draws = seeding.draws(key, restarts, model.k)
    tile = tile_size(rows.x.shape[2] * model.row_bytes(data), schedule)

    run = _Run(model, rows, frame, controls, draws, start)
    result = tiled(functools.partial(_best_run, accelerate, tile), max(1, tile // restarts))(run)

    params = moved(result.x, origin)
    params |= select(result.num_steps == 0, init, {name: params[name] for name in init})
    log_joint = model.log_joint(params, schedule)
    # Moving back rounds the means, and the value must belong to the rounded ones.
    value = when(jnp.any(origin != 0), lambda: total_log_prob(log_joint, raw), result.value) * heaviest
    collapsed, empty = jnp.any(result.aux, axis=1), empty_components(params["weights"], rows)
    duplicate = _duplicates(log_joint, params["weights"], raw) & ~empty
    degenerate = jnp.any(collapsed | empty | duplicate) & ((result.status == Status.STALLED) | result.success)
    result = dataclasses.replace(result, status=pick(degenerate, np.int32(Status.DEGENERATE), result.status))

    history = result.history
    if history:
        history = dataclasses.replace(history, value=history.value * heaviest, x=history.x and moved(history.x, origin))
    state = result.state._replace(x=params)
    solved = is_solved(result, fixed_point.floor_tol(data.dtype))
    params, value = differentiable(model, params, value, solved, data, weights, frame, schedule)
    fields: dict[str, Any] = vars(result) | {
        "x": params,
        "value": value,
        "history": history,
        "state": state,
        "aux": None,
    }
    return FitResult(**fields, collapsed=collapsed, empty=empty, duplicate=duplicate, constant_columns=frame.constant)


def _best_run(accelerate: bool, tile: int, run: _Run) -> Result:
    controls, restarts = run.controls, len(run.draw.quantiles)
    if restarts == 1:
        return _iterate(accelerate, run._replace(start=_first_state(run._replace(draw=_pick_one(run.draw, 0)))))
    starts = jax.vmap(lambda draw: tiled(_first_state, tile)(run._replace(draw=draw)))(run.draw)

    def advance(state: FixedPointState, steps: Array) -> Result:
        brief = dataclasses.replace(controls, max_steps=steps, history_length=0)
        return tiled(functools.partial(_iterate, accelerate), tile)(run._replace(controls=brief, start=state))

    best, result = race(advance, starts, run.rows, controls.max_steps)
    if controls.history_length:
        # The winner runs again, in one piece and on the record.
        quiet = dataclasses.replace(controls, progress=False)
        return _iterate(accelerate, run._replace(controls=quiet, start=_pick_one(starts, best)))
    return result


def _pick_one(batch: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], batch)


def _first_state(run: _Run) -> FixedPointState:
    if isinstance(run.start, FixedPointState):
        return run.start
    return fixed_point.first_state(_complete(run.model, run.rows, run.frame, run.draw, run.start))


def _iterate(accelerate: bool, run: _Run) -> Result:
    model, rows, frame, controls, _, start = run
    return fixed_point.iterate(
        lambda params, slack: model.update(params, rows, frame, controls.schedule, slack),
        start,
        np.zeros((model.k, len(frame.centre)), bool),
        controls,
        accelerate,
    )


def _complete(model: Mixture, rows: Rows, frame: Frame, draw: seeding.Draw, init: Params) -> Params:
    """`init`, with the parameters that it lacks taken from a clustering of the data."""
    if len(init) == len(model.shapes(1)):
        return init
    if model.family.location in init:
        clusters = seeding.assign(rows, frame, init[model.family.location])
    else:
        clusters = seeding.find_clusters(rows, frame, draw)
    return model.start(clusters, frame) | init


def _duplicates(log_joint: Callable[[Array], Array], weights: Array, rows: Rows) -> Array:
    """The components that equal an earlier one. EM never separates them, and would take that saddle for a maximum."""
    quantiles = jnp.asarray((np.arange(_WITNESS_ROWS) + 0.5) / _WITNESS_ROWS, rows.x.dtype)
    logs = log_joint(rows_at(rows, rows.weights, quantiles)) - jnp.log(weights)[:, None]
    gaps = jnp.max(jnp.abs(logs[:, None] - logs), axis=2)
    return jnp.any(jnp.tril(gaps < epsilon(logs.dtype) ** (1 / 3), -1), axis=1)
