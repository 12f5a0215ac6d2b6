"""The hidden Markov structure: each row's component depends on that of the row before."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxopt_lab.core.arrays import PyTree, pick, pytree
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.sharding import map_parts, num_parts
from jaxopt_lab.em import probabilities, recursions
from jaxopt_lab.em.data import Data
from jaxopt_lab.em.family import Emit, Expectation
from jaxopt_lab.em.lanes import Lanes
from jaxopt_lab.em.model import Arranged
from jaxopt_lab.em.probabilities import LOG_ZERO, proportions, safe_log, with_infinity
from jaxopt_lab.em.recursions import BEST, Algebra, Group, summing
from jaxopt_lab.em.rows import Rows, chunk_rows, cut, map_chunks, sum_chunks
from jaxopt_lab.em.seeding import Draw
from jaxopt_lab.em.sequences import read_sequences
from jaxopt_lab.em.structure import Structure, coincide
from jaxopt_lab.em.terms import Params, Shapes, Terms

# The extra chance of staying in a state with which successive restarts begin.
_STICKINESS = (0.5, 0.95, 0.0, 0.8)


@pytree
@dataclasses.dataclass(frozen=True)
class HMM(Structure):
    """A chain of k hidden states, with `initial` (k,) and `transitions` (from, to), that emits rows from `family`.

    Data are one sequence (time,) or (time, d), a list of them, or an array (sequences, time, d). With `lengths`,
    they are such an array with padding, or sequences joined end to end. Answers come in the form of the data.
    """

    simplexes: ClassVar = ("initial", "transitions")

    def log_prob(self, params: Params, data: Any, *, lengths: Any = None, missing: bool = False) -> Any:
        """The log density of each row given the rows before it. It is 0 for padding."""
        return self._by_step(_log_prob, params, data, lengths, missing)

    def filter(self, params: Params, data: Any, *, lengths: Any = None, missing: bool = False) -> Any:
        """The probability of each state given the rows so far, on a last axis of k."""
        return self._by_step(_filter, params, data, lengths, missing)

    def posterior(self, params: Params, data: Any, *, lengths: Any = None, missing: bool = False) -> Any:
        """Smoothing: the probability of each state given the whole sequence, on a last axis of k."""
        return self._by_step(_posterior, params, data, lengths, missing)

    def viterbi(self, params: Params, data: Any, *, lengths: Any = None, missing: bool = False) -> tuple[Any, Array]:
        """The most probable path of each sequence, and the total log probability of these paths with the data."""
        checked, restore = read_sequences(data, None, lengths, missing)
        path, log_prob = self.query(_viterbi, params, self.supported(checked))
        return restore(path), log_prob

    def predict(self, params: Params, data: Any, *, lengths: Any = None, missing: bool = False) -> Any:
        """The paths of `viterbi`. They hold -1 for padding, and for a sequence that is impossible."""
        return self.viterbi(params, data, lengths=lengths, missing=missing)[0]

    def _by_step(self, answer: Callable[..., Array], params: Params, data: Any, lengths: Any, missing: bool) -> Any:
        checked, restore = read_sequences(data, None, lengths, missing)
        return restore(self.query(answer, params, self.supported(checked)))

    def shapes(self, d: int, n: int = 1) -> Shapes:
        return {"initial": (self.k,), "transitions": (self.k, self.k), **self.family.shapes(self.k, d)}

    def read(self, data: Any, weights: Any, lengths: Any, missing: bool) -> Data:
        return self.supported(read_sequences(data, weights, lengths, missing)[0])

    def arrange(self, data: Data, schedule: Schedule) -> Arranged:
        n, d = data.x.shape
        block_rows = chunk_rows(2**30, self.row_bytes(data), schedule, max(1, schedule.max_block_size // self.k))
        lanes = Lanes.of(n, data.lane, self.k, block_rows, _num_parts(data), schedule)
        weights = lanes.spread(data.weights_or_ones())
        rows = cut(lanes.spread(data.x).reshape(-1, d), weights.ravel(), lanes.block * lanes.width)
        # Each row of padding is a sequence of its own, which keeps it apart from the rest.
        starts = lanes.spread(_starts(data)) | (weights == 0)
        return Arranged(rows, self.total_base(rows, data.gaps > 0), (lanes, starts))

    def tile_bytes(self, data: Data, arranged: Arranged) -> int:
        return len(data.x) * self.row_bytes(data)

    def start_own(self, shares: Array, draw: Draw) -> Params:
        stay = jnp.asarray(_STICKINESS, shares.dtype)[draw.number % len(_STICKINESS)]
        return {"initial": shares, "transitions": stay * jnp.eye(self.k, dtype=shares.dtype) + (1 - stay) * shares}

    def expect(
        self, prepared: Any, data: Arranged, frame: Any, schedule: Schedule, slack: Array | None
    ) -> tuple[Array, PyTree]:
        def in_group(rows: Rows, group: Group) -> PyTree:
            weights = rows.weights.reshape(group.starts.shape)
            log_probs, shares, firsts, moves = summing(functools.partial(recursions.smooth, weights), group)

            def expect(emit: Emit) -> Expectation:
                def in_block(x: Array, shares: Array) -> PyTree:
                    return jnp.sum(shares, axis=1), emit(x)[1](shares)

                sums = sum_chunks(in_block, rows.x, shares.reshape(len(shares), self.k, -1))
                return Expectation(jnp.sum(with_infinity(log_probs) * weights), *sums)

            value, counts, statistics = self.family.expectation(prepared[1], frame, expect, slack)
            return value, (counts, {"initial": firsts, "transitions": moves}, statistics)

        return self.over_groups(sum_chunks, in_group, prepared, data, self.family.density(prepared[1], frame, slack))

    def over_groups(
        self,
        over: Callable[..., PyTree],
        visit: Callable[[Rows, Group], PyTree],
        prepared: Any,
        data: Arranged,
        density: Callable[[Array], Array],
        algebra: Algebra = recursions.LOGS,
    ) -> PyTree:
        """Sum or map `visit` over the groups of lanes. Pieces of a sequence are joined in `algebra`."""
        lanes, starts = data.links
        initial, transitions = (safe_log(proportions(prepared[0][name])) for name in self.simplexes)
        grouped = jax.tree.map(lambda leaf: leaf.reshape(len(starts), lanes.blocks, *leaf.shape[1:]), data.rows)

        def emit(block: tuple[Rows, Array]) -> recursions.Emissions:
            (x, weights), starts = block
            densities = jnp.maximum(density(x), LOG_ZERO) * (weights != 0)
            return recursions.emissions_of(initial, densities.reshape(self.k, *starts.shape), starts)

        def group_of(rows: Rows, starts: Array) -> Group:
            log_ones = jnp.zeros((self.k, lanes.width), transitions.dtype)
            return Group(transitions, emit, (rows, starts), starts, log_ones, log_ones, cut=False)

        if not lanes.cut:
            return over(lambda rows, starts: visit(rows, group_of(rows, starts)), grouped, starts)

        def operators(rows: Rows, starts: Array) -> PyTree:
            group = group_of(rows, starts)
            return recursions.operators(algebra, group) if algebra is BEST else summing(recursions.operators, group)

        def visit_pieces(
            rows: Rows, emissions: recursions.Emissions, starts: Array, entry: Array, exit: Array
        ) -> PyTree:
            return visit(
                rows, Group(transitions, lambda emissions: emissions, emissions, starts, entry, exit, cut=True)
            )

        matrices, emissions = map_chunks(operators, grouped, starts)
        joints = map_parts(functools.partial(recursions.joints, algebra), lanes.parts, matrices)
        return over(visit_pieces, grouped, emissions, starts, *joints)

    def log_probs(self, params: Params, data: Data, schedule: Schedule) -> Array:
        return _log_prob(self, params, data, schedule)

    def fit_own(self, params: Params, counts: Array, tallies: Params, terms: Terms) -> Params:
        return {
            name: probabilities.fitted(name, tallies[name], params[name], terms, params[name] > 0)
            for name in self.simplexes
        }

    def duplicates(self, params: Params, rows: Rows, schedule: Schedule) -> Array:
        # States that emit alike still differ if they lead to different futures.
        alike = super().duplicates(params, rows, schedule)
        return alike & coincide(jnp.sum(params["transitions"][:, None] * alike, axis=2))

    def sample_labels(self, params: Params, key: Array, n: int) -> Array:
        ends = jnp.cumsum(jnp.concatenate([params["transitions"], params["initial"][None]]), axis=1)

        def step(state: Array, draw: Array) -> tuple[Array, Array]:
            state = jnp.sum(ends[state] < draw * ends[state, -1], dtype=np.int32)
            return state, state

        return lax.scan(step, jnp.int32(self.k), 1 - jax.random.uniform(key, (n,), ends.dtype))[1]


def _num_parts(data: Data) -> int:
    """A part holds whole sequences."""
    return num_parts(data.x, len(data.x) // data.lane)


def _starts(data: Data) -> Array:
    firsts = jnp.arange(len(data.x)) % data.lane == 0
    return firsts if data.starts is None else firsts | data.starts


def _sweep(
    visit: Callable[[Group], PyTree],
    model: HMM,
    params: Params,
    data: Data,
    schedule: Schedule,
    algebra: Algebra = recursions.LOGS,
) -> tuple[Array, PyTree, Callable[[Array], Array]]:
    """Each row's log probability, what else `visit` gave, and a function that puts such arrays in the rows' order."""
    arranged = model.arrange(data, schedule)
    lanes = arranged.links[0]

    def in_group(rows: Rows, group: Group) -> PyTree:
        log_probs, *rest = visit(group)
        base = map_chunks(lambda x: model.log_base(x, data.gaps > 0), rows.x).reshape(log_probs.shape)
        return pick(rows.weights.reshape(base.shape) == 0, 0, with_infinity(log_probs) + base), rest

    prepared = model.prepare(params, schedule)
    density = functools.partial(model.family.log_density, prepared[1])
    log_probs, rest = model.over_groups(map_chunks, in_group, prepared, arranged, density, algebra)
    return lanes.gather(log_probs, len(data.x)), rest, lambda spread: lanes.gather(spread, len(data.x))


def _marked(values: Array, log_probs: Array, data: Data, for_padding: Any, for_impossible: Any) -> Array:
    def is_impossible(starts: Array, log_probs: Array) -> Array:
        owner = jnp.cumsum(starts) - 1
        return jax.ops.segment_max(~jnp.isfinite(log_probs), owner, len(owner), indices_are_sorted=True)[owner]

    impossible = map_parts(is_impossible, _num_parts(data), _starts(data), log_probs)
    values = pick(impossible, for_impossible, values.T)
    return (values if data.weights is None else pick(data.weights == 0, for_padding, values)).T


def _filtered(group: Group) -> tuple[Array, Array]:
    def run(algebra: Algebra, group: Group) -> tuple[Array, Array]:
        log_probs, filtered, _ = recursions.forward(algebra, group)
        return log_probs, algebra.plain(filtered)

    return summing(run, group)


def _smoothed(group: Group) -> tuple[Array, Array]:
    smoothed = summing(functools.partial(recursions.smooth, jnp.ones(group.starts.shape, group.entry.dtype)), group)
    return smoothed.log_probs, smoothed.shares.swapaxes(1, 2)


def _probabilities(visit: Callable[..., PyTree], model: HMM, params: Params, data: Data, schedule: Schedule) -> Array:
    log_probs, (states,), in_order = _sweep(visit, model, params, data, schedule)
    return _marked(in_order(states.mT), log_probs, data, 0, jnp.nan)


_filter = functools.partial(_probabilities, _filtered)
_posterior = functools.partial(_probabilities, _smoothed)


def _log_prob(model: HMM, params: Params, data: Data, schedule: Schedule) -> Array:
    return _sweep(lambda group: _filtered(group)[:1], model, params, data, schedule)[0]


def _viterbi(model: HMM, params: Params, data: Data, schedule: Schedule) -> tuple[Array, Array]:
    log_probs, pieces, in_order = _sweep(recursions.trace_back, model, params, data, schedule, BEST)
    paths = map_parts(recursions.spliced, _num_parts(data), *pieces)
    return _marked(in_order(paths[:, None]), log_probs, data, -1, -1), jnp.sum(log_probs)
