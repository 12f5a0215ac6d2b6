"""The manual's snippets and the benchmark harness."""

import importlib
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import assert_trees_close, thorough

from benchmarks import acceleration, calls, robustness
from benchmarks.__main__ import timeouts
from benchmarks.measure import in_subprocess

ROOT = Path(__file__).parents[1]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


@pytest.mark.thorough
def test_acceleration_takes_a_fifth_of_the_steps(x64, data_dir):
    for problem in acceleration.problems(data_dir, small=True):
        plain, accelerated = acceleration.count_steps(*problem[1:])
        assert accelerated < plain / 5


def test_the_robustness_benchmark_tells_a_false_success(x64, tmp_path):
    def lazy(f, start, bounds):
        return robustness.Answer(start, True, 1)

    rows = list(robustness.run_problem("rosenbrock-2", {"ours": robustness.ours, "lazy": lazy}))
    assert "| ours | yes | 3 of 3 | 0 | 0 |" in robustness.table(rows)
    assert "| lazy | no | 0 of 3 | 3 | 0 |" in robustness.table(rows)
    robustness.plot_profiles(rows, tmp_path / "profiles.png")
    assert (tmp_path / "profiles.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", [PAGES[0], *thorough(*PAGES[1:])], ids=lambda page: page.name)
def test_the_snippets_of_a_page_run_and_keep_their_assertions(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert "assert" in code or ".check()" in code
    exec(compile(code, page.name, "exec"), {"__name__": "__main__"})


def test_imports_point_one_way():
    order = "core linear em discrete smooth training heuristics equations constrained extrema inference dp plot"
    layers = order.split()
    for rank, layer in enumerate(layers):
        for path in ROOT.glob(
            f"jaxopt_lab/{layer}/*.py" if (ROOT / "jaxopt_lab" / layer).is_dir() else f"*/{layer}.py"
        ):
            imported = re.findall(r"^from jaxopt_lab(?:\.| import )(\w+)", path.read_text(), re.MULTILINE)
            assert set(imported) <= set(layers[: rank + 1]), path


def test_time_limits_fit_in_the_whole_even_if_every_run_takes_its_own(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: sum(clock))
    for limit in timeouts(120, 570, 30):
        clock.append(limit)
    assert sum(clock) == pytest.approx(570) and min(clock[1:]) > 0


@pytest.mark.thorough
def test_the_sweep_of_calls_compares_equal_answers():
    ours, peer = (in_subprocess(calls.measure, "cg", of_peer, timeout=200) for of_peer in (False, True))
    assert set(calls.WAYS) <= set(ours) and "growth" in ours
    assert_trees_close(ours["answers"], peer["answers"], atol=1e-8)


def test_a_peer_that_is_missing_or_hangs_is_reported():
    assert in_subprocess(importlib.import_module, "no_such_peer", timeout=100) == {
        "skipped": "no_such_peer is not installed"
    }
    assert in_subprocess(time.sleep, 100, timeout=0.5) == {"skipped": "no answer in 0.5 s"}


@pytest.mark.thorough
def test_the_benchmarks_write_a_table_json_and_a_plot(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "--sizes", "tiny", "--output", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    linear, mixture = json.loads((tmp_path / "results.json").read_text())["results"]
    assert linear["contenders"]["jax.scipy"]["agrees"] and mixture["contenders"]["scikit-learn"]["agrees"]
    assert mixture["contenders"]["textbook EM"]["agrees"] and len(linear["shares"]) == 2 and min(mixture["shares"]) > 0
    assert "CG, 40 systems of 5" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
