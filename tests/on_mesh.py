"""Jobs on sharded input, and what their compiled programs exchange. Importing it needs no second device."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxopt_lab as jl

_COLLECTIVE = re.compile(r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(")


def exchanged(compiled):
    """How many numbers each collective of a compiled program delivers to one device."""
    results = (re.findall(r"\w+\[([\d,]*)\]", result) for result in _COLLECTIVE.findall(compiled.as_text()))
    return [sum(math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes) for shapes in results]


@dataclasses.dataclass(frozen=True)
class Job:
    run: Callable
    data: tuple  # each is split along its first axis
    most: int  # the numbers that the mathematics must exchange at once


rng = np.random.default_rng(0)
K, D, RESTARTS, DEVICES = 3, 2, 4, 4
CENTRES = np.array([[0.0, 0], [5, 1], [1, 6]])
ROWS = CENTRES[rng.integers(K, size=40_004)] + rng.normal(size=(40_004, D))
FEW = ROWS[:2004]
# One device holds nothing that counts.
WEIGHTS = rng.uniform(size=len(ROWS)) * (np.arange(len(ROWS)) > 11_000)
GAPS = np.where(rng.uniform(size=FEW.shape) < 0.1, np.nan, FEW)
SEQUENCES = CENTRES[np.cumsum(rng.uniform(size=(36, 700)) < 0.1, axis=1) % K] + rng.normal(size=(36, 700, D))
LENGTHS = rng.integers(1, 100, 36)
FEATURES = rng.normal(size=(2004, 6))
TARGETS = FEATURES @ np.arange(6) + rng.normal(size=2004)
FACTORS = rng.normal(size=(1204, 5, 9))
MATRICES, VECTORS = FACTORS @ FACTORS.mT, rng.normal(size=(1204, 5))
LARGE = np.eye(256) + (factor := rng.normal(size=(256, 300))) @ factor.T / 300
LONG = rng.normal(size=4096)
BANDED = scipy.sparse.diags_array([-1, 2.5, -1], offsets=[-1, 0, 1], shape=(4096, 4096))
MIXTURE, CHAIN, KMEANS = jl.em.GaussianMixture(K), jl.em.HMM(jl.em.Gaussian(), K), jl.em.KMeans(K)
COMPONENTS = {"means": CENTRES, "covariances": np.tile(np.eye(D), (K, 1, 1))}
MIXED, CHAINED = {"weights": np.full(K, 1 / K), **COMPONENTS}, {"initial": np.full(K, 1 / K), **COMPONENTS}
CHAINED["transitions"] = 0.1 + 0.7 * np.eye(K)
# The value, and for each component a count, a sum and a sum of squares.
STATISTICS = 1 + K * (1 + D + D * D)
# At the end the components are compared on eight rows, and each device says which of these it holds.
WITNESSES = 8 * DEVICES


def outcome(result):
    return result.x, result.value, result.status


def fit(model, **options):
    return lambda x, weights=None: outcome(jl.em.fit(model, x, weights=weights, **options))


def squares(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def train(**options):
    return lambda *data: outcome(jl.train(squares, np.zeros(6), data, epochs=2, key=jax.random.key(0), **options))


def small_system(A, b):
    return outcome(jl.cg(A, b))


def small_minimum(centre):
    return outcome(jl.minimize(lambda x: jnp.sum(jnp.cosh(x - centre)), np.zeros(5)))


def small_search(centre):
    result = jl.minimize(
        lambda x: jnp.sum((x - centre) ** 2), np.zeros(5), jl.PSO(), bounds=(-5, 5), key=jax.random.key(0), max_steps=20
    )
    return outcome(result)


def deflated(v):
    return (2 + np.cos(LONG)) * v + jnp.mean(v)


def likeliest(*data):
    result = jl.maximum_likelihood(lambda w, row: -squares(w, row), np.zeros(6), data, covariance="sandwich")
    return outcome(result), result.covariance


JOBS = {
    "mixture": Job(fit(MIXTURE), (ROWS,), RESTARTS * STATISTICS),
    "mixture-weighted": Job(fit(MIXTURE, restarts=1), (np.where(WEIGHTS[:, None], ROWS, np.nan), WEIGHTS), WITNESSES),
    "mixture-gaps": Job(fit(MIXTURE, restarts=1, missing=True), (GAPS,), WITNESSES),
    "mixture-few": Job(fit(MIXTURE, restarts=1), (FEW,), WITNESSES),
    "mixture-posterior": Job(lambda x: MIXTURE.posterior(MIXED, x), (ROWS,), D),
    # The statistics, their tangents and their cotangents.
    "mixture-derivative": Job(
        jax.grad(lambda x: jl.em.fit(MIXTURE, x, init=MIXED).x["means"][0, 0]), (FEW,), 3 * STATISTICS
    ),
    "kmeans": Job(lambda x: (outcome(r := jl.em.fit(KMEANS, x)), r.labels), (ROWS,), RESTARTS * STATISTICS),
    "kmeans-empty": Job(fit(KMEANS, init={"means": CENTRES * [[1], [1], [99]]}), (ROWS, WEIGHTS), WITNESSES),
    "kmeans-inertia": Job(lambda x: KMEANS.inertia({"means": CENTRES}, x), (ROWS,), 1),
    "hmm": Job(fit(CHAIN, restarts=1), (SEQUENCES,), STATISTICS + K * (K + 1)),
    "hmm-lengths": Job(
        lambda x, lengths: outcome(jl.em.fit(CHAIN, x, lengths=lengths, init=CHAINED)),
        (SEQUENCES[:, :100], LENGTHS),
        STATISTICS + K * (K + 1),
    ),
    "hmm-paths": Job(lambda x: (CHAIN.viterbi(CHAINED, x), CHAIN.posterior(CHAINED, x)), (SEQUENCES,), DEVICES),
    "minimize": Job(lambda *data: outcome(jl.minimize(squares, np.zeros(6), args=(data,))), (FEATURES, TARGETS), 7),
    "least_squares": Job(
        lambda A, b: outcome(jl.least_squares(lambda w: A @ w - b, np.zeros(6))), (FEATURES, TARGETS), 7
    ),
    "maximum_likelihood": Job(likeliest, (FEATURES, TARGETS), 2 * 36),
    "train-whole": Job(train(), (FEATURES, TARGETS), 7),
    "train-shuffled": Job(train(batch_size=32), (FEATURES, TARGETS), 32 * 7),
    "train-in-order": Job(train(batch_size=32, shuffle=False), (FEATURES, TARGETS), 32 * 7),
    "vmap-cg": Job(jax.vmap(small_system), (MATRICES, VECTORS), 0),
    "vmap-minimize": Job(jax.vmap(small_minimum), (VECTORS,), 1),
    "vmap-population": Job(jax.vmap(small_search), (VECTORS[:64],), 1),
    "vmap-mixture": Job(jax.vmap(fit(MIXTURE, init=MIXED)), (ROWS[:4800].reshape(12, 400, D),), 1),
    "vmap-quadprog": Job(jax.vmap(lambda P, q: outcome(jl.quadprog(P, q, bounds=(0, 1)))), (MATRICES, VECTORS), 0),
    "batch-cg": Job(jl.batch(small_system, chunk_size=100), (MATRICES, VECTORS), 0),
    "batch-shared": Job(lambda b: jl.batch(small_system, (None, 0))(jnp.asarray(MATRICES[0]), b), (VECTORS,), 0),
    "batch-minimize": Job(jl.batch(small_minimum), (VECTORS,), 0),
    "batch-population": Job(jl.batch(small_search), (VECTORS[:64],), 0),
    "batch-derivative": Job(jax.grad(lambda c: jl.batch(small_minimum)(c)[0].sum()), (VECTORS,), 0),
    "cg-dense": Job(lambda A, b: outcome(jl.cg(A, b)), (LARGE, LONG[:256]), 256),
    "cg-function": Job(lambda b: outcome(jl.cg(deflated, b)), (LONG,), 4),
    "cg-banded": Job(lambda b: outcome(jl.cg(BANDED, b)), (LONG,), 4),
}


def start(devices=DEVICES):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_enable_x64", True)


def mesh_of(kind, shape=(DEVICES,)):
    return jax.make_mesh(shape, ("others", "rows")[-len(shape) :], (getattr(AxisType, kind),) * len(shape))


def split(data, mesh):
    return jax.device_put(data, NamedSharding(mesh, PartitionSpec("rows")))


@functools.cache
def on_one_device(name):
    return jax.device_get(jax.jit(JOBS[name].run)(*JOBS[name].data))


def compiled_on_mesh(name, kind):
    mesh, settings = mesh_of(kind), dict(jax.config.values)
    data = split(JOBS[name].data, mesh)
    with jax.set_mesh(mesh):
        compiled = jax.jit(JOBS[name].run).lower(*data).compile()
    assert dict(jax.config.values) == settings
    return jax.device_get(compiled(*data)), exchanged(compiled)


def eagerly_on_mesh(name, kind, shape):
    return jax.device_get(JOBS[name].run(*split(JOBS[name].data, mesh_of(kind, shape))))


def mapped_with_no_context(name):
    """The values of one of the contract's methods, for a split batch and for its last problem alone."""
    from test_contract import METHODS

    solve, ts = METHODS[name].solve, np.linspace(1, 1.5, 8)
    return float(np.asarray(jax.vmap(solve)(split(ts, mesh_of("Explicit"))).check().value)[-1]), float(solve(1.5).value)


def sizes_of_a_sort():
    return exchanged(jax.jit(jnp.sort).lower(split(LONG, mesh_of("Auto"))).compile())


def as_one_of_two(address, index, names):
    """The answers to eager calls, and what a batch prints, in a process that is given its half of the rows alone."""
    start(devices=2)
    jax.distributed.initialize(
        address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    rows = NamedSharding(mesh_of("Auto"), PartitionSpec("rows"))

    def halves(data):
        return [jax.make_array_from_process_local_data(rows, np.split(array, 2)[index]) for array in data]

    answers = {name: process_allgather(JOBS[name].run(*halves(JOBS[name].data)), tiled=True) for name in names}
    shown = repr(jl.batch(jl.cg)(*halves((MATRICES, VECTORS))).check())
    jax.distributed.shutdown()
    return answers, shown
