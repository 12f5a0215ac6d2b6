"""Timing one contender on one case, in a process of its own.

A fresh process makes a first call truly first, frees the device between contenders, and can be ended if it hangs.
"""

import multiprocessing
import platform
import statistics
import time
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import (
    cg,
    em,
    fits,
    gaussian_process,
    hmm,
    kmeans,
    limits,
    logistic,
    plsa,
    programs,
    regression,
    roots,
    smooth,
    sparse,
    svm,
    training,
)
from benchmarks.case import OURS

_PACKAGES = (
    "jaxopt-lab jax jaxlib jax-cuda12-plugin jax-cuda13-plugin optax lineax optimistix gmmx dynamax hmmlearn "
    "faiss-cpu highspy osqp qpax scikit-learn scipy numpy"
)
_MIN_REPEATS, _MAX_REPEATS, _SECONDS, _LONG_SECONDS = 3, 50, 2.0, 10.0


def all_cases(sizes):
    modules = cg, sparse, gaussian_process, regression, fits, roots, em, kmeans, hmm, plsa, smooth, logistic, training
    return [case for module in (*modules, programs, svm) for case in module.cases(sizes)]


def in_subprocess(function, *args, timeout):
    """`function(*args)`, or a dict that says why there is no result."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(sender, function, args))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(timeout) else {"skipped": f"no answer in {timeout:.3g} s"}
    except EOFError:
        return {"skipped": "crashed"}
    finally:
        process.kill()
        process.join()


def _send(sender, function, args):
    try:
        sender.send(function(*args))
    except ModuleNotFoundError as error:
        sender.send({"skipped": f"{error.name} is not installed"})
    except Exception as error:
        sender.send({"skipped": f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"})


def machine(sizes):
    sizes = sizes or ("cpu" if jax.default_backend() == "cpu" else "gpu")
    installed = {package.name.lower().replace("_", "-"): package.version for package in metadata.distributions()}
    return {
        "sizes": sizes,
        "platform": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "runtime": jax.devices()[0].client.platform_version,
        "bytes_per_second": limits.bytes_per_second(sizes),
        "flops_per_second": {dtype: limits.flops_per_second(sizes, dtype) for dtype in ("float32", "float64")},
        "cores": multiprocessing.cpu_count(),
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in _PACKAGES.split() if name in installed},
    }


def measure(sizes, index, name):
    case = all_cases(sizes)[index]
    with (
        jax.enable_x64(case.float64),
        jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"),
    ):
        problem = jax.block_until_ready(case.make())
        jax.jit(jnp.sin)(1.0)  # starts the compiler, which no contender should pay for
        for setting, call in case.contenders[name](problem):
            first, answer = timed(call)
            if case.accurate(problem, np.asarray(answer)):
                times = []
                while len(times) < _MAX_REPEATS and sum(times) < (
                    _LONG_SECONDS if len(times) < _MIN_REPEATS else _SECONDS
                ):
                    times.append(timed(call)[0])
                return {
                    "setting": setting,
                    "first": first,
                    "warm": statistics.median(times),
                    "answer": np.asarray(answer),
                    **({"work": list(map(float, case.work(problem)))} if case.work and name == OURS else {}),
                }
    return {"skipped": "not accurate enough at any setting"}


def timed(call):
    start = time.perf_counter()
    answer = jax.block_until_ready(call())
    return time.perf_counter() - start, answer
