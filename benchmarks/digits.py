"""How soon fit gets many digits on the smooth PDEs, with a wide network, and in float32."""

from statistics import median

import jax
import race
from timing import machine

GOALS = [
    ("poisson2", True, 1e-11),
    ("heat", True, 1e-11),
    ("poisson2-wide", True, 1e-9),
    ("poisson2", False, 2e-5),
]

if __name__ == "__main__":
    print(machine())
    for name, x64, goal in GOALS:
        with jax.enable_x64(x64):
            ends = [race.by_fit(name, seed, 60, goal)[-1] for seed in range(5)]
        times = [seconds if error <= goal else float("inf") for seconds, _, error in ends]
        print(
            f"{name}, float{64 if x64 else 32}: {goal:.0e} after {median(times):.1f} s, the worst "
            f"seed after {max(times):.1f} s, a cold start after {ends[0][1]:.0f} s",
            flush=True,
        )
