"""Time every public function and command, on a small and a large input, each in its own process.

python benchmarks/features.py [NAME ...]    # as in the table; "commands" stands for all of those
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jobs
import numpy as np
from timing import machine, peak_bytes, timed

DEMOS = ("poisson", "invariance", "singular", "entrainment", "ensemble", "certificate")
COMMANDS = [
    "--help",
    *(f"fit {size}.csv --target -1 --out {size}.model" for size in ("small", "large")),
    *(f"predict {size}.model {size}.csv" for size in ("small", "large")),
    "entrain",
    "entrain --n 60 --m 400 --d 7 --h 0.05",
    *(f"demo {name}" for name in DEMOS),
]


def measure(name, size):
    warnings.simplefilter("ignore")  # the peers' complaints about convergence
    ours, baseline = jobs.JOBS[name](size == "large")
    found = {"ours": timed(ours, 1, 0.5)[1:], "bytes": peak_bytes()}
    return found | ({"baseline": timed(baseline, 1, 0.5)[1:]} if baseline else {})


def row(name, first, later, size, baseline=None):
    peer = (
        f"{baseline[0]:9.2f}{baseline[1] * 1e3:11.2f}{baseline[1] / later:8.2f}" if baseline else ""
    )
    print(f"{name:50}{first:9.2f}{later * 1e3:11.2f}{size / 1e6:9.0f}{peer}", flush=True)


def time_function(name):
    for size in ("small", "large"):
        done = subprocess.run([sys.executable, __file__, "--one", name, size], capture_output=True)
        if done.returncode:
            print(f"{name}, {size}: {done.stderr.decode().splitlines()[-1]}")
            continue
        found = json.loads(done.stdout.splitlines()[-1])
        row(f"{name}, {size}", *found["ours"], found["bytes"], found.get("baseline"))


def run_command(command, folder, cache):
    began, environment = time.perf_counter(), os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
    # Linux starts a child's peak memory at its parent's, so a small process stands between.
    relay = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    line = [sys.executable, "-c", relay, sys.executable, "-m", "orbigrad", *command.split()]
    done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, check=True)
    return time.perf_counter() - began, 1024 * int(done.stdout)


def time_commands():
    """The first run starts with an empty compilation cache, and the later one with its entries."""
    with tempfile.TemporaryDirectory() as folder:
        for size in ("small", "large"):
            rows = np.column_stack(jobs.table(size == "large"))
            np.savetxt(Path(folder, f"{size}.csv"), rows, "%.6g", ",")
        for command in COMMANDS:
            cache = tempfile.mkdtemp(dir=folder)
            (first, size), (later, _) = (run_command(command, folder, cache) for _ in range(2))
            row(f"orbigrad {command}", first, later, size)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        print(f"{machine():50} first, s  later, ms peak, MB baseline:first, later   ratio")
        for name in sys.argv[1:] or [*jobs.JOBS, "commands"]:
            time_commands() if name == "commands" else time_function(name)
