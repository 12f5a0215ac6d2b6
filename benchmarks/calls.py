"""Time every public call in each way that it is called: first, warm, under `jit` and in a batch."""

import argparse
import functools
import importlib
import statistics
import subprocess
import sys
import tempfile

import jax
import numpy as np

from benchmarks.catalogue import CALLS
from benchmarks.measure import in_subprocess, timed
from benchmarks.report import duration

BATCH = 509
WAYS = ("first", "eager", "jit", "batch", "large")
_MODULES = {"Optimistix": "optimistix", "gmmx": "gmmx", "qpax": "qpax", "dynamax": "dynamax.hidden_markov_model"}
_IMPORT = (
    "import sys; sys.dont_write_bytecode = False; import time, jax, optax; "
    "start = time.perf_counter(); import jaxopt_lab; print(time.perf_counter() - start)"
)


def warm(function, *args):
    times = [timed(functools.partial(function, *args))[0]]
    while len(times) < 4 or (sum(times[1:]) < 0.3 and len(times) < 300):
        times.append(timed(functools.partial(function, *args))[0])
    return statistics.median(times[1:])


def measure(name, of_peer):
    call, rng = CALLS[name], np.random.default_rng(0)
    jax.config.update("jax_enable_x64", call.float64)
    tiny, large, larger = (n and jax.device_put(call.make(rng, n)) for n in call.sizes)
    many = jax.device_put([np.stack(parts) for parts in zip(*(call.make(rng, call.sizes[0]) for _ in range(BATCH)))])
    if of_peer:
        # A peer's eager call is given `jit` too, and its import is not counted.
        importlib.import_module(_MODULES.get(call.peer[0].split()[0], "jax"))
    eager = jax.jit(call.peer[1]) if of_peer else call.ours
    answer = eager if of_peer else lambda *args: call.answer(call.ours(*args))
    jax.jit(jax.numpy.sin)(1.0)  # starts the compiler
    times = {"first": timed(functools.partial(eager, *tiny))[0], "eager": warm(eager, *tiny)}
    if call.on_host:
        return times | {"large": warm(eager, *large)}
    compiled = jax.jit(answer)
    times |= {
        "jit": warm(jax.jit(lambda many: jax.lax.map(lambda one: answer(*one), many)), many) / BATCH,
        "batch": warm(jax.jit(jax.vmap(answer)), *many),
    }
    times |= {"large": warm(compiled, *large), "answers": jax.device_get([compiled(*tiny), compiled(*large)])}
    if larger and not of_peer:
        memory = [compiled.lower(*args).compile().memory_analysis() for args in (large, larger)]
        before, after = (use.temp_size_in_bytes + use.argument_size_in_bytes for use in memory)
        times["growth"] = f"{warm(compiled, *larger) / times['large']:.1f}x | {after / before:.1f}x"
    return times


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calls", description=__doc__)
    parser.add_argument("names", nargs="*", help="the calls to time; by default all")
    with tempfile.TemporaryDirectory() as folder:
        # An installed package has its bytecode, which the first of these runs writes.
        command = [sys.executable, "-X", f"pycache_prefix={folder}", "-c", _IMPORT]
        imports = [float(subprocess.check_output(command)) for _ in range(5)]
    print(f"Importing the package after jax and optax takes {duration(statistics.median(imports))}.\n")
    print(f"| Call | Peer | First | Eager | `jit` | {BATCH} at once | Large | 10x: time | 10x: memory |")
    print("| --- " * 9 + "|")
    for name in parser.parse_args().names or CALLS:
        peer = CALLS[name].peer
        ours, theirs = (in_subprocess(measure, name, side, timeout=240) if peer or not side else {} for side in (0, 1))
        label = theirs.get("skipped", peer[0]) if peer else ""
        if not all(np.allclose(a, b, atol=1e-2) for a, b in zip(ours.get("answers", ()), theirs.get("answers", ()))):
            label += ", ANSWERS DISAGREE"
        # Ours alone checks its input on each eager call, so there is no ratio for that.
        ratios = {
            way: f" ({theirs[way] / ours[way]:.1f}x)"
            for way in WAYS
            if way in theirs and way in ours and way != "eager"
        }
        cells = [duration(ours[way]) + ratios.get(way, "") if way in ours else "" for way in WAYS]
        print(
            f"| `{name}` | {ours.get('skipped', label)} | {' | '.join(cells)} | {ours.get('growth', '|')} |", flush=True
        )


if __name__ == "__main__":
    main()
