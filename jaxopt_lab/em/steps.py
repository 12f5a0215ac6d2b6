"""The stages of a fit, which are the same for data in memory and for a stream."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxopt_lab.core import fixed_point
from jaxopt_lab.core.arrays import PyTree, pick, pytree, select, static
from jaxopt_lab.core.compiling import jit_by_type
from jaxopt_lab.core.fixed_point import FixedPointState, Update
from jaxopt_lab.core.loop import Controls, Loop
from jaxopt_lab.core.result import Result, Status
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.em import probabilities, seeding
from jaxopt_lab.em.data import Data
from jaxopt_lab.em.frame import Frame, Summary
from jaxopt_lab.em.model import Arranged, Model
from jaxopt_lab.em.result import FitResult
from jaxopt_lab.em.rows import Rows
from jaxopt_lab.em.terms import Params, Terms


@pytree
@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `fit`, checked."""

    key: Any
    init: Params
    state: Any
    terms: Terms
    controls: Controls
    size: tuple[int, int] = static()
    restarts: int = static()
    method: fixed_point.Method = static()


class Notes(NamedTuple):
    """What a step tells about the point that it began at."""

    likelihood: Array  # the objective without the priors
    counts: Array  # (k,)
    collapsed: Array  # (k,): in how many directions
    empty: Array  # (k,)


def blank_notes(model: Model, dtype: Any) -> Notes:
    return Notes(jnp.zeros((), dtype), *(jnp.zeros(model.k, kind) for kind in (dtype, np.int32, bool)))


def arranged(model: Model, data: Data, heaviest: Any, schedule: Schedule) -> Arranged:
    """With weights in units of `heaviest`."""
    return model.arrange(
        data if data.weights is None else dataclasses.replace(data, weights=data.weights / heaviest), schedule
    )


def surveyed(model: Model, data: Data, schedule: Schedule) -> tuple[Arranged, Summary]:
    heaviest = 1 if data.weights is None else jnp.max(data.weights)
    laid_out = arranged(model, data, heaviest, schedule)
    return laid_out, model.summarize(laid_out, heaviest, data.gaps > 0)


def shifted(model: Model, data: Arranged, frame: Frame) -> Arranged:
    return data._replace(rows=data.rows._replace(x=data.rows.x - frame.origin[:, None])) if model.location else data


def framed(model: Model, data: Data, frame: Frame, schedule: Schedule) -> Arranged:
    """`data` as the fit sees them."""
    return shifted(model, arranged(model, data, frame.heaviest, schedule), frame)


def moved(model: Model, params: Params, offset: Array) -> Params:
    return {name: value + offset if name == model.location else value for name, value in params.items()}


def given_start(model: Model, request: Request) -> tuple[Params, FixedPointState | None]:
    """The parameters that the user gave, and the state to resume if there is one."""
    if request.state is None:
        return request.init, None
    blank = {name: jnp.zeros(shape, request.controls.tol.dtype) for name, shape in model.shapes(*request.size).items()}
    state = fixed_point.resumed(request.state, blank, request.controls.tol.dtype)
    return state.x, state


def needs_start(model: Model, request: Request) -> bool:
    return request.state is None and len(request.init) < len(model.shapes(*request.size))


def first_state(model: Model, request: Request, sample: Rows, frame: Frame, draw: seeding.Draw) -> FixedPointState:
    given, state = given_start(model, request)
    given = moved(model, given, -frame.origin)
    if state is not None:
        return state._replace(x=given)
    if needs_start(model, request):
        given = model.start(sample, frame, draw, given, request.size) | given
    return fixed_point.first_state(given)


@jit_by_type
def begun(model: Model, request: Request, starts: FixedPointState, controls: Controls) -> Loop:
    notes = blank_notes(model, controls.tol.dtype)
    return jax.vmap(lambda start: fixed_point.begin(start, notes, controls, request.method))(starts)


@jit_by_type
def unstarted(model: Model, request: Request, starts: FixedPointState) -> Result:
    """A result of no steps for each start."""
    loops = begun(model, request, starts, dataclasses.replace(request.controls, history_length=0))
    return jax.vmap(fixed_point.outcome)(loops)


def expectation(model: Model, prepared: Any, data: Arranged, frame: Frame, schedule: Schedule, slack: Any) -> PyTree:
    value, statistics = model.expect(prepared, data, frame, schedule, slack)
    return value + data.base, statistics


def update(
    model: Model, params: Params, data: Arranged, frame: Frame, schedule: Schedule, slack: Any, memory: Any
) -> Update:
    """One E-step and M-step."""
    prepared = model.prepare(params, schedule)
    if memory is None:
        expected = expectation(model, prepared, data, frame, schedule, slack)
    else:
        *expected, memory = model.expect_from(memory, prepared, data, frame, schedule)
    return maximization(model, params, prepared, expected, frame)._replace(memory=memory)


def maximization(model: Model, params: Params, prepared: Any, expected: PyTree, frame: Frame) -> Update:
    (likelihood, statistics), terms = expected, frame.terms
    step = model.maximize(params, prepared, statistics, frame)
    # An empty component explains far less than the lightest row.
    empty = (step.counts < 1e-3 * frame.lightest) & ~model.pinned(terms)

    def confine(target: Params) -> Params:
        target |= {
            name: probabilities.revived(target[name], params[name], step.params[name]) for name in model.revivable()
        }
        return terms.hold(params, model.confine(target, params, terms))

    return Update(
        likelihood + terms.weight * model.log_prior(params, prepared, frame) if terms.prior else likelihood,
        terms.hold(params, step.params),
        Notes(likelihood, step.counts, jnp.sum(step.collapsed, axis=1, dtype=np.int32), empty),
        lambda change: jnp.concatenate([part.ravel() for part in step.standardize(change).values()]),
        model.leap_units(params, step),
        confine,
    )


def returned_params(model: Model, request: Request, result: Result, frame: Frame) -> Params:
    """Back at the user's origin, with what the run did not change exactly as it was given."""
    given, _ = given_start(model, request)
    params = moved(model, result.x, frame.origin)
    params |= select(result.num_steps == 0, given, {name: params[name] for name in given})
    return frame.terms.hold(given, params)


def rescored(model: Model, params: Params, data: Arranged, frame: Frame, schedule: Schedule) -> Array:
    """The likelihood of returned parameters, whose means were rounded in moving back."""
    memory = model.blank_memory(data, frame, schedule)
    return update(model, moved(model, params, -frame.origin), data, frame, schedule, None, memory).notes.likelihood


def conclusion(
    model: Model, request: Request, result: Result, params: Params, likelihood: Array, rows: Rows, frame: Frame
) -> FitResult:
    """`likelihood` is that of `params`, and `rows` are some of the data as the fit saw them."""
    notes, unit = result.aux, model.unit(frame)
    equal = model.duplicates(result.x, rows, request.controls.schedule)
    duplicate = jnp.any(jnp.tril(equal, -1), axis=1) & ~notes.empty & ~model.pinned(frame.terms._replace(prior={}))
    faulty = jnp.any((notes.collapsed > 0) | notes.empty & model.needs_every_component | duplicate)
    degenerate = faulty & ((result.status == Status.STALLED) | result.success)
    history = result.history
    if history:
        x = history.x and moved(model, history.x, frame.origin)
        history = dataclasses.replace(history, value=history.value * unit, x=x)
    value = likelihood * unit
    return FitResult(
        params,
        value,
        result.error,
        pick(degenerate, np.int32(Status.DEGENERATE), result.status),
        result.num_steps,
        result.num_evals,
        history=history,
        state=result.state._replace(x=params),
        collapsed=notes.collapsed > 0,
        empty=notes.empty,
        duplicate=duplicate,
        constant_columns=frame.constant,
        bic=bic(model, request, result, value, frame),
    )


def bic(model: Model, request: Request, result: Result, value: Array, frame: Frame) -> Array:
    likelihood = model.likelihood_of(value, result.aux.counts * frame.heaviest, request.size[0])
    return model.bic_of(likelihood, frame.total * frame.heaviest, request.size)
