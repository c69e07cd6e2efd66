"""Error against time on seven PDEs, for fit and six peers. It draws accuracy.png.

On seed 0 every peer runs with its defaults, and with other values of its main setting. The best
with defaults and the best of all then run on the other seeds, where fit stops at a hundredth of
their least error. Runs are kept in accuracy.json, and those it holds are not made again.
"""

import argparse
import itertools
import json
from pathlib import Path

import accuracy_report
import pdes
import peers
import race
from timing import machine

PILOT = 1 / 6  # of the time; then a setting goes on only if it might yet beat the best peer
SHOWS_LATE = ("scimba ENG", "scimba ANaGRAM")  # their settings always get the whole time
MORE_DAMPED = 1e-3


def can_run(name, peer):
    """Leaves out a peer whose first step would not end in time."""
    pde = pdes.PDES[name]
    params = sum((m + 1) * n for m, n in itertools.pairwise(pde.sizes))
    if peer == "ENGD":
        return params < 4000
    return peer in ("Adam", "L-BFGS") or pde.interior**2 * params < 3e11


def entries(name, peer, seconds, tune, to_beat):
    """The peer's runs on seed 0, with their settings."""
    default = race.Peer(name, 0, peer, None)
    yield None, default.until(seconds)
    close = peer in SHOWS_LATE or race.lowest(default.until(seconds))[2] < 30 * to_beat
    for setting in peers.PEERS[peer][1] if tune else ():
        run = race.Peer(name, 0, peer, setting)
        ours, usual = (race.lowest(r.until(PILOT * seconds))[2] for r in (run, default))
        goes_on = peer in SHOWS_LATE or ours < usual / 30 or (close and ours < usual)
        yield setting, run.until(seconds if goes_on else PILOT * seconds)


def contest(name, runs, options):
    """Yields the runs that `runs` lacks."""

    def lacks(**fields):
        return not accuracy_report.select(runs, pde=name, **fields)

    def run(method, setting, seed, curve):
        return {"pde": name, "method": method, "setting": setting, "seed": seed, "curve": curve}

    def to_beat():
        rivals = [run for run in accuracy_report.select(runs, pde=name) if run["method"] != "fit"]
        return min((race.lowest(run["curve"])[2] for run in rivals), default=1.0)

    for peer in peers.PEERS:
        if can_run(name, peer) and lacks(method=peer):
            tune = name in pdes.HEADLINE or options.tune_all
            found = entries(name, peer, options.seconds, tune, to_beat())
            yield [run(peer, setting, 0, curve) for setting, curve in found]
    tried = accuracy_report.select(runs, pde=name, method="scimba ENG", seed=0)
    if len(tried) == 3 and accuracy_report.best(tried)["setting"] is None:  # so less was worse
        curve = race.Peer(name, 0, "scimba ENG", MORE_DAMPED).until(options.seconds)
        yield [run("scimba ENG", MORE_DAMPED, 0, curve)]
    for tuned, seed in itertools.product((False, True), range(options.seeds)):
        peer, setting = accuracy_report.champion(runs, name, tuned)
        if name in pdes.HEADLINE and lacks(method=peer, setting=setting, seed=seed):
            curve = race.Peer(name, seed, peer, setting).until(options.seconds)
            yield [run(peer, setting, seed, curve)]
    for seed in range(options.seeds):
        if lacks(method="fit", seed=seed):
            goal = to_beat() / 100 if seed else 0.0
            yield [run("fit", None, seed, race.by_fit(name, seed, options.seconds, goal))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*pdes.HEADLINE, "kovasznay", "poisson10"])
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--tune-all", action="store_true", help="also on the two large PDEs")
    options, store = parser.parse_args(), Path("accuracy.json")
    runs = json.loads(store.read_text()) if store.exists() else []
    print(machine())
    for name in options.names:
        for new in contest(name, runs, options):
            runs += new
            store.write_text(json.dumps(runs))
            for run in new:
                seconds, _, error = race.lowest(run["curve"])
                print(*list(run.values())[:4], f"{error:.1e} at {seconds:.1f} s", flush=True)
    accuracy_report.summarise(runs)
    accuracy_report.draw(runs, "accuracy.png")


if __name__ == "__main__":
    main()
