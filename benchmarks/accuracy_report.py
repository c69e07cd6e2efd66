"""The table and the figure of accuracy.py."""

import math
from statistics import geometric_mean, median

import numpy as np
import pdes
import peers
from matplotlib.figure import Figure
from race import lowest


def select(runs, **fields):
    return [run for run in runs if all(run[key] == value for key, value in fields.items())]


def best(runs):
    return min(runs, key=lambda run: lowest(run["curve"])[2])


def champion(runs, name, tuned):
    """The peer and setting with the least error on seed 0."""
    found = select(runs, pde=name, seed=0, **({} if tuned else {"setting": None}))
    winner = best([run for run in found if run["method"] != "fit"])
    return winner["method"], winner["setting"]


def _duel(runs, theirs):
    """The peer's lowest row, and fit's first row that is as low."""
    target = lowest(theirs["curve"])
    (ours,) = select(runs, pde=theirs["pde"], method="fit", seed=theirs["seed"])
    return target, next((row for row in ours["curve"] if row[2] <= target[2]), [math.inf] * 3)


def summarise(runs):
    names = list(dict.fromkeys(run["pde"] for run in runs))
    for tuned in (False, True):
        print("Against the tuned peers" if tuned else "Against the peers' defaults")
        medians = []
        for name in names:
            peer, setting = champion(runs, name, tuned)
            duels = [
                _duel(runs, run) for run in select(runs, pde=name, method=peer, setting=setting)
            ]
            ratios = [theirs[0] / ours[0] for theirs, ours in duels]
            theirs, ours = np.median(duels, 0)
            medians += [median(ratios)] * (name in pdes.HEADLINE)
            print(
                f"  {name}: {peer} ({setting}) {theirs[2]:.0e} at {theirs[0]:.1f} s, fit at "
                f"{ours[0]:.2f} s; ratio {median(ratios):.1f}, worst {min(ratios):.1f} of "
                f"{len(ratios)}; cold on seed 0: {duels[0][0][1]:.0f} s, fit {duels[0][1][1]:.0f} s"
            )
        if medians and min(medians) > 0:
            print(f"  geometric mean: {geometric_mean(medians):.1f}")
    for name in names:
        last = [run["curve"][-1][2] for run in select(runs, pde=name, method="fit")]
        print(f"{name}: fit ends at", ", ".join(f"{error:.0e}" for error in last))


def draw(runs, path):
    """Seed 0 of each peer, and all seeds of fit. A peer's curve is its least error so far."""
    names = list(dict.fromkeys(run["pde"] for run in runs))
    figure = Figure((13, 3.1 * (len(names) // 4 + 1)), layout="constrained")
    *panels, key = figure.subplots(len(names) // 4 + 1, 4).flat
    for axes, name in zip(panels, names, strict=False):
        for colour, peer in enumerate(peers.PEERS):
            found = select(runs, pde=name, method=peer, seed=0)
            for run, style in ((found[0], ":"), (best(found), "-")) if found else ():
                seconds, _, errors = np.transpose(run["curve"])
                axes.plot(seconds, np.minimum.accumulate(errors), style, color=f"C{colour}", lw=1.3)
        for run in select(runs, pde=name, method="fit"):
            seconds, _, errors = np.transpose(run["curve"])
            axes.plot(
                seconds, errors, "k", lw=1 if run["seed"] else 2.2, alpha=0.35 if run["seed"] else 1
            )
        axes.set(
            title=name, yscale="log", xlabel="seconds", ylabel="relative error", xlim=(0, None)
        )
        axes.grid(alpha=0.25)
    for axes in (*panels[len(names) :], key):
        axes.axis("off")
    key.plot([], "k", lw=2.2, label="orbigrad, defaults")
    key.plot([], "k", lw=1, alpha=0.35, label="its other seeds")
    for colour, peer in enumerate(peers.PEERS):
        key.plot([], color=f"C{colour}", label=peer)
    key.plot([], ":", color="grey", label="dotted: defaults; solid: best setting")
    key.legend(loc="center", frameon=False)
    figure.savefig(path, dpi=90)
