"""Adam on a small network, in batches of 32. Every contender shuffles on each epoch and records its mean loss."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_lab as jl
from benchmarks.case import Case

# (rows, layer widths, epochs)
SIZES = {"cpu": (8192, (16, 32, 32, 4), 10), "odd": (6112, (11, 45, 3), 7), "gpu": (65536, (16, 32, 32, 4), 10)}
BATCH, RATE = 32, 3e-3


def loss(layers, batch):
    hidden, labels = batch
    for weights, bias in layers[:-1]:
        hidden = jnp.tanh(hidden @ weights + bias)
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ layers[-1][0] + layers[-1][1], labels).mean()


def make(rows, widths, epochs):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, widths[0]))
    labels = np.argmax(np.sin(X @ rng.normal(size=(widths[0], widths[-1])) / 3), axis=1)
    layers = [(rng.normal(size=(a, b)) / a**0.5, np.zeros(b)) for a, b in itertools.pairwise(widths)]
    return *jax.tree.map(jnp.asarray, (layers, (X, labels))), jax.random.key(0), epochs


def trained(layers, data, key, epochs, rate):
    return jl.train(loss, layers, data, jl.Adam(rate), batch_size=BATCH, epochs=epochs, key=key).history.value


def optax_step(rate, carry, batch):
    layers, state = carry
    value, gradient = jax.value_and_grad(loss)(layers, batch)
    updates, state = optax.adam(rate).update(gradient, state)
    return (optax.apply_updates(layers, updates), state), value


def scanned(layers, data, key, epochs, rate):
    def epoch(carry, key):
        order = jax.random.permutation(key, len(data[0])).reshape(-1, BATCH)
        carry, values = jax.lax.scan(functools.partial(optax_step, rate), carry, (data[0][order], data[1][order]))
        return carry, values.mean()

    return jax.lax.scan(epoch, (layers, optax.adam(rate).init(layers)), jax.random.split(key, epochs))[1]


def ours(problem):
    yield "", functools.partial(trained, *problem, RATE)


def compiled(run, rates, problem):
    *inputs, epochs = problem

    def one(inputs, rate):
        return run(*inputs, epochs, rate)

    yield "", functools.partial(jax.jit(jax.vmap(one, (None, 0)) if np.ndim(rates) else one), inputs, rates)


def python_loop(problem):
    layers, data, _, epochs = problem
    step, (X, labels) = jax.jit(functools.partial(optax_step, RATE)), jax.device_get(data)

    def run():
        rng, carry, values = np.random.default_rng(0), (layers, optax.adam(RATE).init(layers)), []
        for _ in range(epochs):
            for rows in rng.permutation(len(X)).reshape(-1, BATCH):
                carry, value = step(carry, (X[rows], labels[rows]))
                values.append(value)
        return np.array(values).reshape(epochs, -1).mean(axis=1)

    yield "", run


def cases(sizes):
    if sizes not in SIZES:
        return
    rows, widths, epochs = SIZES[sizes]
    name, rates = f"Training {'-'.join(map(str, widths))}", np.geomspace(1e-3, 1e-2, 64, dtype=np.float32)
    case = Case(
        "train",
        f"{name}, {epochs * rows // BATCH} steps, beside a loop",
        functools.partial(make, rows, widths, epochs),
        ours,
        {"Python loop over optax": python_loop},
        lambda _, losses: np.all(losses[..., -1] < 0.8 * losses[..., 0]),
        # The orders of the rows differ.
        lambda losses, others: np.allclose(losses, others, rtol=0.2),
        target=4,
    )
    yield case
    scan = {"hand-written scan": functools.partial(compiled, scanned, RATE)}
    yield dataclasses.replace(case, name=case.name.replace("loop", "scan"), peers=scan, target=0.9)
    sweeps = [functools.partial(compiled, run, rates) for run in (trained, scanned)]
    yield dataclasses.replace(
        case, name=f"{name}, 64 rates at once", ours=sweeps[0], peers={"vmapped scan": sweeps[1]}, target=None
    )
