"""Two real processes on loopback, joined by jax.distributed."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import oracle

import orbigrad as og

EXAMPLE = Path(__file__).parent.parent / "examples" / "hosts.py"
WORKER = """
import os, runpy, signal, sys, jax, numpy as np, orbigrad as og
jax.config.update("jax_platforms", "cpu")
example, address, rank, folder, fate = sys.argv[1:]
example = runpy.run_path(example)
problem, start = example["join"](address, 2, int(rank)), example["start"]()

def watch(now):
    if fate == "killed" and now.step == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return now.step == 6

if fate == "killed":
    step = og.natural_gradient(problem, start | {"v": start["b"] / 10}, og.Damped(1e-4))
    np.savez(f"{folder}/step{rank}", **step)
# Only one process has the callback, and the other must follow it.
result = og.fit(problem, start, checkpoint=f"{folder}/run", callback=watch if rank == "1" else None)
np.savez(f"{folder}/fit{rank}", losses=result.history.loss, seconds=result.history.seconds)
"""


def test_two_processes_give_the_step_of_one_and_resume_after_a_kill(tmp_path):
    example = runpy.run_path(EXAMPLE)

    def run(fate):
        address = example["free_address"]()
        command = [sys.executable, "-c", WORKER, EXAMPLE, address]
        workers = [subprocess.Popen([*command, rank, tmp_path, fate]) for rank in "01"]
        try:  # the survivor has a minute from the end of the other
            return workers[1].wait(300), workers[0].wait(60)
        finally:
            for worker in workers:
                worker.kill()

    killed, survivor = run("killed")
    assert killed == -9
    assert survivor != 0
    start, data = example["start"](), example["samples"]()
    rows = oracle.rows(example["misfit"], start | {"v": start["b"] / 10}, *data)
    for rank in "01":
        step = dict(np.load(tmp_path / f"step{rank}.npz"))
        assert oracle.gap(step, oracle.step(*rows, 1e-4)) < 1e-10

    with np.load(tmp_path / "run") as stored:
        times = stored["table"][:, 0]
    assert len(times) == 3
    assert run("spared") == (0, 0)
    alone = og.fit(og.squares(example["misfit"], *data), start, steps=6)
    for rank in "01":
        with np.load(tmp_path / f"fit{rank}.npz") as found:
            np.testing.assert_allclose(found["losses"], alone.history.loss, rtol=1e-7)
            np.testing.assert_array_equal(found["seconds"][:3], times)
