"""Global searches in a box, beside SciPy and evosax: `python -m benchmarks.global_search`.

Every contender gets the same instances and the same number of evaluations. Then each peer's best method is timed to
the value that it ended with on each seed, and so are we.
"""

import argparse
import contextlib
import functools
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxopt_lab as jl
from benchmarks import landscapes
from benchmarks.measure import timed
from benchmarks.report import duration

# Below this, all values count as the minimum.
SOLVED = 1e-8
# A peer is not charged for the time that it spends on the last hundredth of its value.
MARGIN = 1.01
OUR_SOLVERS = [jl.CMAES(), jl.DifferentialEvolution()]
EVOSAX = [("CMA_ES", None), ("CMA_ES", 64), ("CMA_ES", 256), ("DifferentialEvolution", 64), ("PSO", 64)]


class Outcome(NamedTuple):
    value: float
    seconds: float  # until it came within the margin of that value


def goal_for(value):
    return max(MARGIN * value, SOLVED)


def ours(solver, name, instance, seed, budget, target=SOLVED):
    radius = landscapes.FUNCTIONS[name][1]
    options = {"bounds": (-radius, radius), "key": jax.random.key(seed), "max_evals": budget, "target": target}
    return timed(lambda: jl.minimize(landscapes.value, instance.start, solver, args=(name, instance), **options).value)


@functools.cache
def evosax_run(method, count, name, size):
    from evosax import algorithms

    count, radius = count or int(4 + 3 * np.log(size)), landscapes.FUNCTIONS[name][1]
    strategy = getattr(algorithms, method)(population_size=count, solution=jnp.zeros(size))
    params = strategy.default_params
    if method == "CMA_ES":
        params = params.replace(std_init=jnp.asarray(radius / 2))

    @jax.jit
    def run(instance, key, budget, target):
        def evaluate(points):
            return jax.vmap(lambda x: landscapes.value(x, name, instance))(points)

        def generation(carry):
            state, key, spent = carry
            key, for_ask, for_tell = jax.random.split(key, 3)
            points, state = strategy.ask(for_ask, state, params)
            points = jnp.clip(points, -radius, radius)
            return strategy.tell(for_tell, points, evaluate(points), state, params)[0], key, spent + count

        key, for_points, for_init = jax.random.split(key, 3)
        points = jax.random.uniform(for_points, (count, size), minval=-radius, maxval=radius)
        start = (instance.start,) if method == "CMA_ES" else (points, evaluate(points))
        first = (strategy.init(for_init, *start, params), key, 0 if method == "CMA_ES" else count)
        last = jax.lax.while_loop(lambda c: (c[2] + count <= budget) & (c[0].best_fitness > target), generation, first)
        return last[0].best_fitness

    return run


def by_evosax(method, count, name, instance, seed, budget):
    run = functools.partial(
        evosax_run(method, count, name, len(instance.start)), instance, jax.random.key(seed), budget
    )
    value = float(run(SOLVED))
    return Outcome(value, timed(lambda: run(goal_for(value)))[0])


class _Done(Exception):
    pass


def by_scipy(method, name, instance, seed, budget):
    radius, records, spent, start = landscapes.FUNCTIONS[name][1], [(np.inf, 0)], [0], time.perf_counter()

    def f(x):
        values = landscapes.value(x.T, name, instance, np)
        spent[0] += values.size
        if (best := values.min()) < records[-1][0]:
            records.append((best, time.perf_counter() - start))
        if spent[0] >= budget or best <= SOLVED:
            raise _Done
        return values

    options = {
        "bounds": [(-radius, radius)] * len(instance.start),
        "x0": instance.start,
        "rng": seed,
        "maxiter": budget,
    }
    with contextlib.suppress(_Done):
        if method == "dual_annealing":
            scipy.optimize.dual_annealing(f, no_local_search=True, **options)
        else:
            scipy.optimize.differential_evolution(
                f, tol=0, polish=False, vectorized=True, updating="deferred", **options
            )
    return Outcome(records[-1][0], next(seconds for value, seconds in records if value <= goal_for(records[-1][0])))


PEERS = {
    "evosax": {f"{m}{f', {n}' if n else ''}": functools.partial(by_evosax, m, n) for m, n in EVOSAX},
    "SciPy": {m: functools.partial(by_scipy, m) for m in ("differential_evolution", "dual_annealing")},
}


def compare(name, size, seeds, budget, libraries):
    instances = [(landscapes.instance(name, size, seed), seed) for seed in range(seeds)]
    finals = [np.median([ours(solver, name, *run, budget)[1] for run in instances]) for solver in OUR_SOLVERS]
    cells = [f"{name}, {size}", *map(shown, finals)]
    for library in libraries:
        outcomes = {label: [peer(name, *run, budget) for run in instances] for label, peer in PEERS[library].items()}
        medians = {label: np.median(runs, axis=0) for label, runs in outcomes.items()}
        best = min(medians, key=lambda label: (max(medians[label][0], SOLVED), medians[label][1]))
        # We may need more evaluations than the peer had. A seed that takes ten times as many counts as never.
        goals = [goal_for(outcome.value) for outcome in outcomes[best]]
        runs = [ours(OUR_SOLVERS[0], name, *run, 10 * budget, goal) for run, goal in zip(instances, goals)]
        seconds = np.median([seconds if value <= goal else np.inf for (seconds, value), goal in zip(runs, goals)])
        value, theirs = medians[best]
        cells += [f"{shown(value)} ({best})", f"{duration(theirs)} / {duration(seconds)} = {theirs / seconds:.1f}x"]
    return cells


def shown(value):
    return "0" if value <= SOLVED else f"{value:.2g}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.global_search", description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[10, 30])
    parser.add_argument("--evals", type=int, default=5000, help="for each variable")
    parser.add_argument("--seeds", type=int, default=11)
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    titles = ["Problem", *(type(solver).__name__ for solver in OUR_SOLVERS)]
    titles += [title for library in options.peers for title in (f"Best of {library}", "Its time / ours")]
    print(f"| {' | '.join(titles)} |\n" + "| --- " * len(titles) + "|")
    for name in landscapes.FUNCTIONS:
        for size in options.sizes:
            cells = compare(name, size, options.seeds, options.evals * size, options.peers)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
