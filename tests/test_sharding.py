"""Sharded input, on four CPU devices of one process and on two processes. JAX counts its devices when it starts."""

import concurrent.futures
import multiprocessing
import os
import socket
import subprocess
import sys

import numpy as np
import on_mesh
import pytest
from helpers import assert_trees_close

EVERYDAY = {"mixture-few", "vmap-cg", "train-shuffled"}
kinds = pytest.mark.parametrize("kind", ["Auto", "Explicit"])


def fresh_processes(count=1):
    return concurrent.futures.ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module")
def on_four_devices():
    with fresh_processes() as pool:
        pool.submit(on_mesh.start).result()
        yield lambda function, *args, **options: pool.submit(function, *args, **options).result()


def marked(name):
    return pytest.param(
        name, marks=[pytest.mark.thorough] * (name not in EVERYDAY) + [pytest.mark.quick] * (name in EVERYDAY)
    )


@kinds
@pytest.mark.parametrize("name", [marked(name) for name in on_mesh.JOBS])
def test_answers_equal_those_on_one_device_and_only_what_is_needed_is_exchanged(on_four_devices, name, kind):
    found, sizes = on_four_devices(on_mesh.compiled_on_mesh, name, kind)
    assert_trees_close(found, on_four_devices(on_mesh.on_one_device, name), rtol=1e-9, atol=1e-9)
    assert max(sizes, default=0) <= on_mesh.JOBS[name].most
    assert bool(sizes) >= (on_mesh.JOBS[name].most > 1)


@pytest.mark.thorough
@kinds
@pytest.mark.parametrize("name", ["mixture-few", "train-shuffled", "batch-cg", "batch-shared", "vmap-cg", "cg-dense"])
def test_an_eager_call_on_a_mesh_of_two_axes_needs_no_context(on_four_devices, name, kind):
    found = on_four_devices(on_mesh.eagerly_on_mesh, name, kind, (2, 2))
    assert_trees_close(found, on_four_devices(on_mesh.on_one_device, name), rtol=1e-9, atol=1e-9)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["mixture-few", "train-shuffled", "batch-cg", "vmap-minimize", "cg-dense"])
def test_an_explicit_axis_may_have_one_device(on_four_devices, name):
    found = on_four_devices(on_mesh.eagerly_on_mesh, name, "Explicit", (1,))
    assert_trees_close(found, on_four_devices(on_mesh.on_one_device, name), rtol=1e-9, atol=1e-9)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["cg-sparse", "lstsq", "LM", "em", "SQP"])
def test_vmap_over_an_explicit_axis_needs_no_context(on_four_devices, name):
    np.testing.assert_allclose(*on_four_devices(on_mesh.mapped_with_no_context, name), rtol=1e-8)


@pytest.mark.thorough
def test_the_count_of_what_is_exchanged_sees_a_gather(on_four_devices):
    assert max(on_four_devices(on_mesh.sizes_of_a_sort)) >= len(on_mesh.LONG)


@pytest.mark.thorough
def test_two_processes_that_hold_half_the_rows_each_give_the_answers_of_one(on_four_devices):
    names = ["mixture-weighted", "hmm-lengths", "kmeans-empty", "minimize", "train-shuffled", "cg-dense", "batch-cg"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    with fresh_processes() as first, fresh_processes() as second:
        futures = [pool.submit(on_mesh.as_one_of_two, address, i, names) for i, pool in enumerate((first, second))]
        outcomes = [future.result() for future in futures]
    for answers, shown in outcomes:
        assert shown == "Result(1204 problems, 602 CONVERGED)"
        for name in names:
            assert_trees_close(answers[name], on_four_devices(on_mesh.on_one_device, name), rtol=1e-9, atol=1e-9)


@pytest.mark.thorough
@pytest.mark.parametrize("job", ["em", "train", "minimize", "search"])
def test_a_run_that_is_killed_and_resumed_from_orbax_ends_as_one_left_alone(job, tmp_path):
    def run(folder, fatal_stage):
        command = [
            sys.executable,
            os.path.join(os.path.dirname(__file__), "long_run.py"),
            job,
            folder,
            str(fatal_stage),
        ]
        return subprocess.run(command, capture_output=True, text=True, timeout=200)

    killed = run(tmp_path / "killed", 2)
    assert killed.returncode == -9, killed.stderr[-3000:]
    resumed, alone = run(tmp_path / "killed", -1), run(tmp_path / "alone", -1)
    assert (resumed.returncode, alone.returncode) == (0, 0), resumed.stderr[-3000:]
    (stages, x, _), (all_stages, expected, in_one_call) = (done.stdout.splitlines() for done in (resumed, alone))
    assert stages in ("1 2 3", "2 3") and all_stages == "0 1 2 3"
    assert x == expected
    np.testing.assert_allclose(*(np.array(line.split(), float) for line in (x, in_one_call)), rtol=1e-9)
