"""Time jaxopt_lab beside its peers, on whichever device JAX has."""

import argparse
import importlib.util
import json
import statistics
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.case import OURS
from benchmarks.measure import all_cases, in_subprocess, machine, measure

_FIRST_CALL_PROCESSES = 5


def run_case(sizes, index, case, timeout):
    entries = {}
    for name in case.contenders:
        print(f"{case.name}: {name}", file=sys.stderr)
        count = _FIRST_CALL_PROCESSES if case.first_call else 1
        runs = [in_subprocess(measure, sizes, index, name, timeout=timeout) for _ in range(count)]
        skipped = [run for run in runs if "skipped" in run]
        entries[name] = skipped[0] if skipped else runs[0] | {"first": statistics.median(run["first"] for run in runs)}
    answers = {name: entry.pop("answer") for name, entry in entries.items() if "answer" in entry}
    for name, answer in answers.items() if OURS in answers else ():
        entries[name]["agrees"] = bool(case.agree(answers[OURS], answer))
    metric = "first" if case.first_call else "warm"
    comparable = [name for name in case.peers if entries[name].get("agrees")]
    fastest = min(comparable, key=lambda name: entries[name][metric], default=None)
    return {
        "case": case.name,
        "target": case.target,
        "metric": metric,
        "fastest_peer": fastest,
        "ratio": fastest and entries[fastest][metric] / entries[OURS][metric],
        "contenders": entries,
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[
            "cg",
            "sparse",
            "gp",
            "lstsq",
            "fits",
            "root",
            "em",
            "kmeans",
            "hmm",
            "plsa",
            "bfgs",
            "first",
            "logistic",
            "train",
            "programs",
            "svm",
        ],
        help="the groups to run",
    )
    parser.add_argument(
        "--sizes",
        choices=["cpu", "gpu", "odd", "tiny"],
        help="by default those that fill the device; 'odd' are near the CPU sizes but not round",
    )
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one contender on one case")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"))
    options = parser.parse_args()

    host = in_subprocess(machine, timeout=120)
    sizes = options.sizes or ("cpu" if host["platform"] == "cpu" else "gpu")
    rows = [
        run_case(sizes, index, case, options.timeout)
        for index, case in enumerate(all_cases(sizes))
        if not options.only or case.group in options.only
    ]
    title = f"{host['device']}, {host['cores']} cores, jax {host['versions']['jax']}"
    table = f"{title}\n\n{report.summary(rows)}\n\n{report.details(rows)}\n"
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
