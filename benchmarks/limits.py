"""What the device can do at most, as measured with the simplest programs."""

import time

import jax
import jax.numpy as jnp

# The numbers to add up, which no cache holds, and the width of the matrices to multiply.
SIZES = {"cpu": (2**26, 2048), "odd": (2**26, 2048), "gpu": (2**29, 8192), "tiny": (2**16, 64)}


def least_time(function, array):
    function, times = jax.jit(function), []
    for _ in range(5):
        start = time.perf_counter()
        jax.block_until_ready(function(array))
        times.append(time.perf_counter() - start)
    return min(times)


def bytes_per_second(sizes):
    array = jnp.ones((SIZES[sizes][0] // 1024, 1024), "float32")
    return array.nbytes / least_time(lambda array: jnp.sum(array, axis=1), array)


def flops_per_second(sizes, dtype):
    """At full precision, which a GPU's tensor cores do not give in float32."""
    width = SIZES[sizes][1]
    with jax.enable_x64(True):
        matrix = jnp.ones((width, width), dtype)
        return 2 * width**3 / least_time(lambda matrix: jnp.matmul(matrix, matrix, precision="highest"), matrix)
