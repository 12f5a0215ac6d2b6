"""Time jaxopt_lab beside its peers, on whichever device JAX has."""

import argparse
import importlib.util
import json
import math
import statistics
import sys
import time
from pathlib import Path

from benchmarks import report
from benchmarks.case import OURS
from benchmarks.measure import all_cases, in_subprocess, machine, measure

_FIRST_CALL_PROCESSES = 5
_MAIN_TABLE_SECONDS = 570


def timeouts(longest, seconds, count):
    """Time limits for `count` runs that must all end within `seconds`. Each may take twice its share."""
    deadline = time.monotonic() + seconds
    for left in range(count, 0, -1):
        yield min(longest, max(deadline - time.monotonic(), 0) / ((left + 1) / 2))


def run_case(host, index, case, timeouts):
    entries = {}
    for name in case.contenders:
        print(f"{case.name}: {name}", file=sys.stderr)
        count = _FIRST_CALL_PROCESSES if case.first_call else 1
        timeout = next(timeouts)
        runs = [in_subprocess(measure, host["sizes"], index, name, timeout=timeout) for _ in range(count)]
        skipped = [run for run in runs if "skipped" in run]
        entries[name] = skipped[0] if skipped else runs[0] | {"first": statistics.median(run["first"] for run in runs)}
    answers = {name: entry.pop("answer") for name, entry in entries.items() if "answer" in entry}
    for name, answer in answers.items() if OURS in answers else ():
        entries[name]["agrees"] = bool(case.agree(answers[OURS], answer))
    metric = "first" if case.first_call else "warm"
    comparable = [name for name in case.peers if entries[name].get("agrees")]
    fastest = min(comparable, key=lambda name: entries[name][metric], default=None)
    peaks = host["bytes_per_second"], host["flops_per_second"]["float64" if case.float64 else "float32"]
    return {
        "case": case.name,
        "target": case.target,
        "metric": metric,
        "fastest_peer": fastest,
        "ratio": fastest and entries[fastest][metric] / entries[OURS][metric],
        "shares": [work / entries[OURS]["warm"] / peak for work, peak in zip(entries[OURS].get("work", ()), peaks)],
        "contenders": entries,
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    groups = list(dict.fromkeys(case.group for case in all_cases("cpu")))
    parser.add_argument("--only", nargs="+", choices=groups, help="the groups to run, in place of the main table")
    parser.add_argument("--all", action="store_true", help="run every group")
    parser.add_argument(
        "--sizes",
        choices=["cpu", "gpu", "odd", "tiny"],
        help="by default those that fill the device; 'odd' are near the CPU sizes but not round",
    )
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one contender on one case")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"))
    options = parser.parse_args()

    start = time.monotonic()
    host = in_subprocess(machine, options.sizes, timeout=120)
    if "skipped" in host:
        sys.exit(f"JAX could not use its device: {host['skipped']}")
    wanted = groups if options.all else options.only
    cases = [(i, c) for i, c in enumerate(all_cases(host["sizes"])) if (c.group in wanted if wanted else c.work)]
    seconds = math.inf if wanted else _MAIN_TABLE_SECONDS - (time.monotonic() - start)
    limits = timeouts(options.timeout, seconds, sum(len(case.contenders) for _, case in cases))
    rows = [run_case(host, index, case, limits) for index, case in cases]
    title = f"{host['device']}, {host['cores']} cores, jax {host['versions']['jax']}"
    table = f"{title}\n\n{report.summary(rows)}\n\n{report.shares(rows, host)}\n\n{report.details(rows)}\n"
    print(table)
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "results.md").write_text(table)
    (options.output / "results.json").write_text(json.dumps({"machine": host, "results": rows}, indent=2))
    if importlib.util.find_spec("matplotlib"):
        report.plot(rows, title, options.output / "results.png")
    else:
        print("No plot: matplotlib is not installed.", file=sys.stderr)
    disagreed = any(entry.get("agrees") is False for row in rows for entry in row["contenders"].values())
    return int(disagreed or any("skipped" in row["contenders"][OURS] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
