"""One fit on several hosts, each of which holds its own share of the samples.

python examples/hosts.py                       # two processes on this machine
python examples/hosts.py --processes 8 --rank R --coordinator HOST:PORT    # once on each host
"""

import argparse
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import orbigrad as og

SAMPLES = 480


def misfit(params, x, y):
    return jnp.tanh(x @ params["w"] + params["b"]) @ params["v"] - y


def start():
    rng = np.random.default_rng(0)  # the same on every host
    return {"w": rng.normal(size=(2, 160)), "b": rng.normal(size=160), "v": np.zeros(160)}


def samples():
    x = np.random.default_rng(1).uniform(-1, 1, (SAMPLES, 2))
    return x, np.sin(3 * x[:, 0]) * x[:, 1]


def join(coordinator, processes, rank):
    """The problem, with its samples spread over the devices of all hosts."""
    jax.config.update("jax_enable_x64", True)
    # The timeouts bound the wait for a host that has died.
    jax.distributed.initialize(
        coordinator, processes, rank, heartbeat_timeout_seconds=20, shutdown_timeout_seconds=10
    )
    spread = NamedSharding(jax.make_mesh((jax.device_count(),), ("s",)), PartitionSpec("s"))
    own = (np.split(array, processes)[rank] for array in samples())
    return og.squares(misfit, *(jax.make_array_from_process_local_data(spread, x) for x in own))


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--rank", type=int)
    parser.add_argument("--coordinator", help="where rank 0 listens")
    parser.add_argument("--checkpoint", help="a file that all hosts see")
    options = parser.parse_args()
    if options.rank is None:
        command = [sys.executable, *sys.argv, "--coordinator", free_address(), "--rank"]
        workers = [subprocess.Popen([*command, str(rank)]) for rank in range(options.processes)]
        sys.exit(any([worker.wait() for worker in workers]))  # noqa: C419 (wait for all)
    problem = join(options.coordinator, options.processes, options.rank)
    result = og.fit(problem, start(), steps=20, checkpoint=options.checkpoint)
    if options.rank == 0:
        print(f"On {jax.process_count()} processes: {result}")
