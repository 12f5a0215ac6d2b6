import functools
import math
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pandas as pd
import pytest
import scipy.stats
from helpers import assert_close, assert_trees_close, central_difference, name_of
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxopt_lab as jl
from jaxopt_lab.training.shuffle import random_order

KEY = jax.random.key(0)
rng = np.random.default_rng(0)
X = rng.normal(size=(50, 3)).astype(np.float32)
Y = X @ np.float32([1, -2, 3]) + 0.1 * rng.normal(size=50).astype(np.float32)
DATA, START = (X, Y), np.zeros(3, np.float32)


def squares(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def dropped_out(w, batch, key):
    return squares(w, (batch[0] * jax.random.bernoulli(key, 0.9, batch[0].shape) / 0.9, batch[1]))


@pytest.mark.quick
@pytest.mark.parametrize("batch_size", [None, 1, 16, 1000])
def test_unshuffled_descent_equals_a_numpy_loop(batch_size):
    size, w, means = min(batch_size or 50, 50), START, []
    for _ in range(3):
        means.append(0)
        for start in range(0, 50, size):
            rows, errors = X[start : start + size], X[start : start + size] @ w - Y[start : start + size]
            w, means[-1] = w - 0.05 * 2 * errors @ rows / size, means[-1] + errors @ errors / 50
    result = jl.train(squares, START, DATA, jl.GradientDescent(0.05), batch_size=batch_size, epochs=3, shuffle=False)
    assert (result.status, result.num_steps, result.num_epochs) == (jl.Status.COMPLETED, 3 * -(-50 // size), 3)
    assert_close(result.x, w, rtol=1e-5)
    assert_close(result.history.value, means, rtol=1e-4)
    assert_close(result.value, squares(w, DATA), rtol=1e-4)


@settings(max_examples=6)
@given(rows=st.integers(2, 30), size=st.integers(1, 12))
def test_every_row_counts_once_and_equally_in_each_epoch(rows, size):
    options = {"batch_size": size, "epochs": 2, "key": KEY}
    result = jl.train(lambda w, ids: -jnp.mean(w[ids]), np.zeros(rows), np.arange(rows), optax.sgd(1.0), **options)
    assert_close(result.x, 2 / min(size, rows), rtol=1e-6)


def test_a_line_search_gives_a_short_batch_a_short_step():
    result = jl.train(
        lambda w, y: jnp.mean((w - y) ** 2), 5.0, [0, 0, 0, 0, 8], jl.Newton(), batch_size=4, epochs=1, shuffle=False
    )
    assert_close(result.x, 2, atol=1e-5)


def test_each_epoch_has_its_own_order_and_each_step_its_own_key():
    def record(w, ids, log, key):
        count, seen, drawn = log
        return w * 0, (count + 1, seen.at[count].set(ids[0]), drawn.at[count].set(jax.random.uniform(key)))

    def run(key):
        log = (0, np.zeros(40, np.int32), np.zeros(40))
        return jl.train(record, 0.0, np.arange(20), batch_size=1, epochs=2, key=key, model_state=log).model_state

    count, seen, drawn = jax.device_get(run(KEY))
    assert count == 40 and sorted(seen[:20]) == sorted(seen[20:]) == list(range(20))
    assert list(seen[:20]) != list(seen[20:]) and len(set(drawn)) == 40
    chex.assert_trees_all_equal(run(jax.random.PRNGKey(0)), (count, seen, drawn))
    assert list(run(jax.random.key(1))[1]) != list(seen)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_all_orders_are_equally_likely(size):
    orders = jax.vmap(lambda key: random_order(key, size))(jax.random.split(KEY, 24_000))
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == math.factorial(size) and scipy.stats.chisquare(counts).pvalue > 1e-3


def test_neighbouring_rows_are_scattered():
    order = np.asarray(random_order(KEY, 100_003))
    assert_close(np.sort(order), np.arange(100_003))
    gaps = np.diff(order) % len(order)
    assert scipy.stats.chisquare(np.bincount(gaps * 100 // len(order))).pvalue > 1e-3
    assert_close(len(np.unique(gaps)) / len(order), 1 - 1 / np.e, atol=0.01)


def test_metrics_are_means_over_rows_and_arguments_are_passed():
    def loss(w, batch, penalty):
        return squares(w, batch) + penalty * w @ w, {"y": jnp.mean(batch[1]), "size": w @ w}

    options = {"args": (0.5,), "has_aux": True, "validation": (X[:7], Y[:7]), "history": "x"}
    result = jl.train(loss, START, DATA, jl.Adam(0.1), batch_size=16, epochs=4, key=KEY, **options)
    assert_close(result.history.aux["y"], Y.mean(), rtol=1e-5)
    assert_trees_close((result.value, result.aux), loss(result.x, DATA, 0.5), rtol=1e-5)
    assert_close(result.history.validation, [loss(w, (X[:7], Y[:7]), 0.5)[0] for w in result.history.x], rtol=1e-5)
    assert_close(result.history.validation_aux["y"], Y[:7].mean(), rtol=1e-5)


def to_mean(w, y):
    return jnp.mean((w - y) ** 2)


@pytest.mark.parametrize("data", [np.ones(4), lambda: iter([np.ones(4)])], ids=["memory", "stream"])
def test_early_stopping_returns_the_best_epoch(data):
    # After epoch t the parameter is 1 - 0.8^t, which is nearest to 0.5 at t = 3.
    result = jl.train(to_mean, 0.0, data, jl.GradientDescent(0.1), epochs=20, validation=[0.5], patience=2).check()
    assert (result.num_epochs, result.num_steps) == (5, 5)
    assert_close([result.x, result.state.x, result.value], [1 - 0.8**3, 1 - 0.8**5, 0.8**6], rtol=1e-5)
    assert result.history.value.shape == (20,) and np.isnan(result.history.value[5:]).all()


def test_tol_stops_when_the_training_loss_levels_off():
    result = jl.train(to_mean, 0.0, [0, 2], jl.GradientDescent(0.1), epochs=100, tol=1e-2).check()
    losses = 1 + 0.64 ** np.arange(100)
    assert result.num_epochs == 2 + np.argmax(-np.diff(losses) / losses[:-1] <= 1e-2)
    assert result.error <= 1e-2


def test_divergence_fails_alone_and_keeps_finite_parameters():
    results = jax.vmap(lambda rate: jl.train(to_mean, 0.0, np.ones(4), jl.GradientDescent(rate), epochs=60))(
        jnp.array([0.25, 1e3])
    )
    assert results.status.tolist() == [jl.Status.COMPLETED, jl.Status.NONFINITE]
    assert results.x[0] == 1 and np.isfinite(results.x[1]) and results.num_epochs[1] < 10
    assert jl.train(to_mean, 0.0, [1, np.nan], jl.LBFGS(), epochs=2).status == jl.Status.NONFINITE


def chunks():
    return ((X[i : i + 20], Y[i : i + 20]) for i in range(0, 50, 20))


def through_pickle(state, _):
    return pickle.loads(pickle.dumps(state))


def through_orbax(state, folder, template=True):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", state if template else None)


@pytest.mark.parametrize(
    ("data", "store", "stop"),
    [
        (DATA, through_pickle, {"epochs": 1}),
        (DATA, through_pickle, {"epochs": 4, "max_steps": 9}),
        (DATA, through_orbax, {"epochs": 1}),
        (DATA, functools.partial(through_orbax, template=False), {"epochs": 1}),
        (chunks, through_pickle, {"epochs": 4, "max_steps": 12}),
    ],
    ids=["pickle", "mid-epoch", "orbax", "orbax-without-template", "mid-chunk"],
)
@pytest.mark.thorough
def test_resuming_is_bit_for_bit(data, store, stop, tmp_path):
    run = functools.partial(jl.train, dropped_out, START, data, SCHEDULED, batch_size=8, key=KEY)
    whole, first = run(epochs=4), run(**stop)
    resumed = run(epochs=3, state=store(first.state, tmp_path))
    chex.assert_trees_all_equal((resumed.x, resumed.state.memory), (whole.x, whole.state.memory))
    assert first.num_steps + resumed.num_steps == whole.num_steps


SCHEDULED = jl.Adam(optax.cosine_decay_schedule(0.1, 40))


def test_a_stream_equals_the_same_batches_in_memory():
    run = functools.partial(jl.train, squares, START, solver=jl.Momentum(0.05), epochs=3, shuffle=False)
    expected = run(data=DATA, batch_size=20, validation=DATA)

    class Loader:
        __iter__ = staticmethod(chunks)

    for result in (run(data=chunks, validation=chunks), run(data=Loader(), batch_size=20, validation=DATA)):
        assert result.num_steps == 9
        assert_trees_close(
            (result.x, result.value, result.history), (expected.x, expected.value, expected.history), 1e-4
        )


def test_a_loader_may_reuse_its_buffer():
    def refilled():
        buffer = np.empty(2**16, np.float32)
        for number in range(20):
            buffer[:] = number
            yield buffer
        buffer[:] = -1

    result = jl.train(to_mean, 0.0, refilled(), jl.GradientDescent(0.5), epochs=1)
    assert_close([result.x, result.value, result.history.value[0]], [19, 0, 19 / 20], atol=1e-3)


def test_an_endless_iterator_is_read_no_further_than_needed():
    numbers = iter(range(100))
    stream = (np.full(2, float(number)) for number in numbers)
    first = jl.train(to_mean, 0.0, stream, jl.GradientDescent(0.5), epochs=1, max_steps=5)
    second = jl.train(to_mean, 0.0, stream, jl.GradientDescent(0.5), epochs=1, max_steps=3, state=first.state)
    assert (first.x, second.x, next(numbers)) == (4, 7, 8)


@pytest.mark.parametrize("solver", [jl.LBFGS(), jl.NonlinearCG(), jl.TrustRegion(), optax.lbfgs()], ids=name_of)
def test_full_batch_steps_of_other_solvers(solver):
    assert_close(jl.train(squares, START, DATA, solver, epochs=25).check().x, np.linalg.lstsq(X, Y)[0], atol=1e-3)


def test_frozen_parameters_bounds_and_data_as_users_hold_it():
    def loss(p, batch):
        return jnp.mean((batch["table"] @ p["w"] + p["b"] - batch["y"]) ** 2)

    data = {"table": pd.DataFrame({"a": [1, 0, 1], "b": [0, 1, 1]}), "y": [11, 7, 13]}
    options = {"frozen": {"w": False, "b": True}, "bounds": (None, {"w": [4, None], "b": None})}
    result = jl.train(loss, {"w": [0, 0], "b": 5.0}, data, jl.LBFGS(), epochs=10, **options)
    assert_trees_close(result.x, {"w": np.array([4, 3]), "b": 5}, atol=1e-4)


def test_half_precision_parameters_stay_so():
    result = jl.train(squares, jnp.zeros(3, jnp.bfloat16), DATA, jl.Adam(0.03), batch_size=10, epochs=60, key=KEY)
    assert result.x.dtype == jnp.bfloat16 and result.state.memory.moments[0].nu.dtype == np.float32
    assert_close(result.x.astype(np.float32), [1, -2, 3], atol=0.1)


def test_derivatives_through_the_steps(x64):
    @jax.jit
    def outer(t):
        data = (X, np.float64(Y) * t)
        result = jl.train(squares, jnp.full(3, t), data, jl.Adam(0.1 * t), batch_size=16, epochs=3, key=KEY)
        return result.value + result.x.sum()

    assert_close(jax.grad(outer)(1.3), central_difference(outer, 1.3), rtol=1e-6)


def test_a_sweep_of_rates_compiles_once(compilations):
    def run(rate):
        return jl.train(squares, START, DATA, jl.Adam(rate), batch_size=10, epochs=2, key=KEY)

    rates = np.geomspace(1e-3, 1, 64)
    run(0.5)
    compilations.clear()
    values = [run(rate).value for rate in rates.tolist()]
    assert not compilations
    swept = jax.jit(jax.vmap(run))(rates.astype(np.float32))
    assert len(compilations) == 1
    assert_close(swept.value, values, rtol=1e-3)


def test_the_program_leaves_precision_alone_and_never_calls_the_host():
    traced = jax.jit(lambda w: jl.train(squares, w, DATA, batch_size=16, epochs=2, key=KEY)).trace(START)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "dot_general" in text and "HIGHEST" not in text and "callback" not in text


@pytest.mark.parametrize("data", [DATA, chunks], ids=["memory", "stream"])
def test_progress(data, capsys):
    jl.train(squares, START, data, epochs=3, progress=True).check()
    jax.effects_barrier()
    shown = capsys.readouterr().err
    assert "3/3" in shown and "loss=" in shown and shown.count("\n") == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": (X, Y[:-1])}, ValueError, "data must hold arrays that share"),
        ({"data": (X[:0], Y[:0])}, ValueError, "data must hold"),
        ({"data": list(chunks())}, ValueError, "iter"),
        ({"data": chunks()}, ValueError, "one epoch"),
        ({"data": lambda: iter([])}, ValueError, "no rows"),
        ({"validation": (X, Y[:3])}, ValueError, "validation must"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": 8}, TypeError, "needs a key"),
        ({"batch_size": 8, "key": 0}, TypeError, "key must be"),
        ({"loss": dropped_out}, TypeError, "needs a key"),
        ({"epochs": 1.5}, TypeError, "epochs"),
        ({"patience": -1}, ValueError, "patience"),
        ({"params": [np.nan, 0, 0]}, ValueError, "params holds NaN"),
        ({"frozen": True}, ValueError, "no parameter"),
        ({"frozen": {"w": True}}, ValueError, "frozen does not match"),
        ({"frozen": "w"}, TypeError, "frozen must hold"),
        ({"solver": "adam"}, TypeError, "solver must"),
        ({"state": START}, TypeError, "state must"),
        ({"loss": lambda w, batch: batch[0] @ w}, TypeError, "loss must return one real"),
        ({"loss": lambda w, batch, state: w.sum(), "model_state": 0}, TypeError, r"\(value, model_state\)"),
        ({"loss": lambda w, batch, state: (w.sum(), w), "model_state": 0}, ValueError, "model_state"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        jl.train(**{"loss": squares, "params": START, "data": DATA, "epochs": 2} | options)
