"""Tours of the TSPLIB instances by each method: `python -m benchmarks.tsplib <folder of .tsp files>`."""

import functools
import sys
from pathlib import Path

import jax
import numpy as np

import jaxopt_lab as jl
from benchmarks.measure import timed

OPTIMA = {"eil51": 426, "berlin52": 7542, "st70": 675, "kroA100": 21282, "ch150": 6528}
SOLVERS = [
    jl.SimulatedAnnealing(),
    jl.HillClimbing(),
    jl.TabuSearch(),
    jl.GeneticAlgorithm(),
    jl.AntColony(),
    jl.HoneybeeMating(),
]
SEEDS = 10


def read_distances(path, seed):
    """With the cities shuffled, and each distance rounded as TSPLIB prescribes."""
    lines = path.read_text().partition("NODE_COORD_SECTION")[2].partition("EOF")[0].splitlines()
    cities = np.random.default_rng(seed).permutation(np.loadtxt(lines)[:, 1:])
    return np.floor(np.linalg.norm(cities[:, None] - cities, axis=2) + 0.5)


def length(distances, tour):
    tour = np.asarray(tour)
    assert sorted(tour) == list(range(len(distances)))
    return distances[tour, np.roll(tour, -1)].sum()


def main(folder):
    print(f"| Method | {' | '.join(OPTIMA)} | Slowest call |\n" + "| --- " * (len(OPTIMA) + 2) + "|")
    for solver in SOLVERS:
        cells, slowest = [], 0
        for name, optimum in OPTIMA.items():
            runs = []
            for seed in range(SEEDS):
                distances = read_distances(folder / f"{name}.tsp", seed)
                seconds, result = timed(functools.partial(jl.tsp, distances, solver, key=jax.random.key(seed)))
                runs.append((100 * (length(distances, result.x) / optimum - 1), seconds))
            gaps, times = np.transpose(runs)
            cells.append(f"{np.median(gaps):.2f}, {gaps.max():.2f}; {np.median(times):.2f} s")
            slowest = max(slowest, times.max())
        print(f"| {type(solver).__name__} | {' | '.join(cells)} | {slowest:.1f} s |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
