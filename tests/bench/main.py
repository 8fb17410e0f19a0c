"""Runs the chosen workloads, each in a folder of its own, and prints a table of medians."""

import argparse
import contextlib
import signal
import sys
import tempfile
from pathlib import Path

import beside
import breadth
import cloud
import scale
from rig import TARGET, Bench

WORKLOADS = {
    "ping": beside.ping,
    "files": beside.files,
    "tree": beside.tree,
    "large": beside.large,
    "local": beside.local,
    "fleet": beside.fleet,
    "moto": cloud.moto,
    "10000": lambda bench: scale.fleet(bench, 10_000),
    "50000": lambda bench: scale.fleet(bench, 50_000),
    "peers": scale.peers,
    "delay": scale.delay,
    "commands": breadth.commands,
    "resources": breadth.resources,
    "system": breadth.on_machine,
    "presto": breadth.presto,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workloads", nargs="*", help=f"of: {', '.join(WORKLOADS)}")
parser.add_argument("--alone", action="store_true", help="time only Saltern")
arguments = parser.parse_args()
for name in set(arguments.workloads) - set(WORKLOADS):
    parser.error(f"there is no workload {name}")

signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
print("| Workload | Saltern | Beside | Ratio | Target |\n|---|---|---|---|---|", flush=True)
for name in arguments.workloads or WORKLOADS:
    with contextlib.ExitStack() as stack:
        # On the same disk as the build, since /tmp may be memory.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="b", dir=TARGET))
        WORKLOADS[name](Bench(Path(folder), stack, with_peers=not arguments.alone))
