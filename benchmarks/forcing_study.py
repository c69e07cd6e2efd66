"""Does forcing, switched off at the end, leave a lower loss than none? 200 draws, paired.

Random targets cannot be predicted, so a second task has targets from a teacher network.
"""

import numpy as np
from scipy.stats import binomtest
from timing import machine

import orbigrad as og
from orbigrad.demos import relu

DRAWS, AMPLITUDES = 200, (0.01, 0.05, 0.07)
FORCED, QUIET = 30_159, 9_841  # steps: 72 periods, so that the envelope ends at zero
FITTED = 1e-12


def losses(seed, teacher):
    """Half the mean squared error on the 10 points and on 1,000 new ones, for each amplitude."""
    x, y, signs = relu.draw_data(1010, 20, 3, seed)
    if teacher:
        y = np.maximum(x @ relu.draw_weights(20, 3, DRAWS + seed).T, 0) @ signs[::-1] / 20**0.5
    train, test = relu.make_problem(x[:10], y[:10], signs), relu.make_problem(x[10:], y[10:], signs)
    found = []
    for amplitude in (0, *AMPLITUDES):
        w = relu.draw_weights(20, 3, seed)
        for size, steps in ((amplitude, FORCED), (0, QUIET)):
            forcing = relu.make_forcing(size)
            w = og.simulate(
                train, w, forcing, step_size=0.15, steps=steps, record_every=steps
            ).params
        found.append((float(train.loss(w)) / 10, float(test.loss(w)) / 1000))
    return np.maximum(found, FITTED)


def compare(forced, plain):
    lower, higher = int(np.sum(forced < 0.99 * plain)), int(np.sum(forced > 1.01 * plain))
    chance = binomtest(lower, lower + higher).pvalue
    ratio = np.exp(np.mean(np.log(forced / plain)))
    return f"{lower} lower, {higher} higher, ratio {ratio:.3f}, p = {chance:.1g}"


if __name__ == "__main__":
    print(machine())
    for teacher in (False, True):
        found = np.array([losses(seed, teacher) for seed in range(DRAWS)])
        for i, amplitude in enumerate(AMPLITUDES, 1):
            train, test = (compare(found[:, i, k], found[:, 0, k]) for k in (0, 1))
            print(
                f"{'teacher' if teacher else 'random'} | {amplitude} | {train} | {test}", flush=True
            )
