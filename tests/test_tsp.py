import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, name_of, thorough
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lab as jl
from benchmarks import tsplib
from jaxopt_lab.heuristics.tours import Tours

KEY = jax.random.key(0)
seeds = st.integers(0, 2**31 - 1)


def shortest(distances):
    tours = np.array([(0, *rest) for rest in itertools.permutations(range(1, len(distances)))])
    return distances[tours, np.roll(tours, -1, axis=1)].sum(axis=1).min()


def plane(rng, n):
    cities = rng.random((n, 2))
    return np.linalg.norm(cities[:, None] - cities, axis=2)


@pytest.mark.quick
@given(seeds, st.sampled_from(["plane", "one-way", "negative", "missing roads", "ties"]))
def test_eight_cities_of_any_kind_match_brute_force(seed, kind):
    rng = np.random.default_rng(seed)
    distances = {
        "plane": plane(rng, 8),
        "one-way": rng.random((8, 8)),
        "negative": plane(rng, 8) - 5,
        "missing roads": np.where(rng.random((8, 8)) < 0.4, np.inf, rng.random((8, 8))),
        "ties": rng.integers(0, 2, (8, 8)).astype(float),
    }[kind]
    np.fill_diagonal(distances, rng.choice([0, np.inf, np.nan]))
    result, expected = jl.tsp(distances, key=jax.random.key(seed)), shortest(distances)
    assert result.x[0] == 0 and result.status == (jl.Status.COMPLETED if expected < np.inf else jl.Status.NONFINITE)
    assert_close([result.value, tsplib.length(distances, result.x)], [expected] * 2, rtol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("solver", tsplib.SOLVERS, ids=name_of)
def test_the_smallest_tours_and_one_way_roads_by_each_method(solver):
    assert jl.tsp([[7]], solver, key=KEY).check().value == 0
    for n in (2, 3, 4, 9):
        distances = np.random.default_rng(n).integers(1, 99, (n, n))
        assert jl.tsp(distances, solver, key=KEY).check().value == shortest(distances)


@jax.jit
def before_and_after(distances, key):
    space = Tours.of(distances)
    tour = space.sample(key)
    return tour.order, space.settle(tour)


@pytest.mark.thorough
@given(seeds, st.booleans())
def test_shortening_keeps_a_tour_and_never_lengthens_it(seed, symmetric):
    rng = np.random.default_rng(seed)
    distances = plane(rng, 60) + (not symmetric) * rng.random((60, 60)) / 5
    start, tour = before_and_after(distances, jax.random.key(seed))
    assert tsplib.length(distances, tour.order) < 0.6 * tsplib.length(distances, start)
    assert np.array_equal(tour.order[tour.places], np.arange(60)) and not tour.unchecked.any()


@pytest.mark.parametrize("name", ["berlin52", *thorough("eil51", "st70", "kroA100", "ch150")])
def test_tsplib_by_default(name, data_dir):
    distances = tsplib.read_distances(data_dir / "tsplib" / f"{name}.tsp", 0)
    result = jl.tsp(distances, key=KEY, target=1.01 * tsplib.OPTIMA[name]).check()
    assert tsplib.OPTIMA[name] <= tsplib.length(distances, result.x) == result.value <= 1.01 * tsplib.OPTIMA[name]


@pytest.mark.thorough
@pytest.mark.parametrize("solver", tsplib.SOLVERS[1:], ids=name_of)
def test_tsplib_by_each_other_method(solver, data_dir):
    distances = tsplib.read_distances(data_dir / "tsplib" / "kroA100.tsp", 0)
    assert tsplib.length(distances, jl.tsp(distances, solver, key=KEY, target=1.01 * 21282).check().x) <= 1.01 * 21282


@pytest.mark.quick
@pytest.mark.thorough
def test_many_cities_on_a_circle():
    angles = 2 * np.pi * np.random.default_rng(0).permutation(1100) / 1100
    result = jl.tsp(2 * np.abs(np.sin((angles[:, None] - angles) / 2)), key=KEY, target=2 * np.pi * 1.0001)
    assert_close(result.check().value, 2 * np.pi, rtol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("schedule", [jl.schedule.CPU, jl.schedule.GPU], ids=["cpu-schedule", "gpu-schedule"])
def test_a_batch_in_any_units_with_a_failure(schedule):
    distances = plane(np.random.default_rng(0), 9)
    with jl.schedule.use_schedule(schedule):
        results = jax.jit(jax.vmap(lambda s: jl.tsp(s * distances, key=KEY)))(jnp.array([1e-12, np.nan, 1e12]))
    assert results.status.tolist() == [jl.Status.COMPLETED, jl.Status.NONFINITE, jl.Status.COMPLETED]
    assert_close(results.value[::2], shortest(distances) * np.array([1e-12, 1e12]), rtol=1e-6)


@pytest.mark.thorough
def test_a_start_is_kept_and_a_resumed_run_equals_one_run():
    distances = plane(np.random.default_rng(0), 400)
    whole, first = (jl.tsp(distances, key=KEY, max_steps=steps) for steps in (60, 20))
    assert np.array_equal(jl.tsp(distances, state=first.state, max_steps=40).x, whole.x)
    assert jl.tsp(distances, key=KEY, x0=whole.x, max_steps=0).value <= whole.value < first.value


@pytest.mark.parametrize(
    ("distances", "message"),
    [
        (np.ones((5, 2)), "coordinates"),
        ([[0, np.nan], [1, 0]], "NaN"),
        (np.broadcast_to(np.float32(1), (10_001,) * 2), "most"),
    ],
)
def test_bad_distances_are_named(distances, message):
    with pytest.raises(ValueError, match=message):
        jl.tsp(distances, key=KEY)
