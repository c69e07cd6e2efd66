"""One optimiser on one PDE, against the clock. A curve has rows (seconds, cold seconds, error)."""

import jax
import pdes
import peers
from timing import Stopwatch

import orbigrad as og


def by_fit(name, seed, seconds, goal=0.0):
    problem, params, error = pdes.draw(name, seed)
    watch, curve = Stopwatch(), []
    error(params)  # compiles it

    def note(now):
        curve.append((watch.lap(), watch.cold, error(now.params)))  # which counts against fit
        return curve[-1][0] > seconds or curve[-1][2] <= goal

    with watch:
        # The limit only ends a run that finds no further step.
        og.fit(problem, params, seconds=seconds + 30, callback=note)
    return [row for row in curve if row[0] <= seconds]


class Peer:
    """A run that can be continued."""

    def __init__(self, name, seed, peer, setting):
        problem, params, self.error = pdes.draw(name, seed)
        self.draw, self.setting = problem if callable(problem) else None, setting
        if self.draw:
            problem = self.draw(None, 0, None)
        if peer == "L-BFGS":  # its memory needs one function
            self.draw = None
        self.watch, self.steps, self.curve = Stopwatch(), 0, [(0.0, 0.0, self.error(params))]
        with Stopwatch() as setup:
            update, self.state, self.params_of = peers.PEERS[peer][0](problem, params, setting)
        self.watch.cold = self.watch.compiling = setup.cold
        self.update, self.data = jax.jit(update), peers.data_of(problem)

    def until(self, seconds):
        while (warm := self.watch.cold - self.watch.compiling) < seconds:
            with self.watch:
                while self.watch.lap() <= min(1.02 * warm, seconds):
                    self._step()
            error = self.error(self.params_of(self.state))
            self.curve.append((self.watch.cold - self.watch.compiling, self.watch.cold, error))
        return [row for row in self.curve if row[0] <= seconds and row[2] == row[2]]

    def _step(self):
        if self.draw:
            self.data = peers.data_of(self.draw(None, self.steps, None))
        self.state = jax.block_until_ready(self.update(self.state, self.data))
        self.steps += 1


def lowest(curve):
    """The row with the least error."""
    return min(curve, key=lambda row: row[2])
