"""Many nodes, from the fleet simulator, and a bad network."""

import asyncio
import os
import random
import shutil
import tempfile
import threading
import time
from pathlib import Path

from rig import MINION, TARGET, Saltern, memory, row, run, timed, wait_until, write

SIMULATOR = TARGET / "release/saltern-fleet-sim"


def simulate(bench, count, name="saltern"):
    """Gives the project, and what its master took of memory before the nodes came."""
    project = Saltern.plain(bench, name)
    master = project.master()
    empty, token = memory(master["pid"]), project.json("token", "create", "--uses", count)["token"]
    # The nodes' own disks are not what is measured.
    folder = tempfile.mkdtemp(dir="/dev/shm")
    bench.stack.callback(shutil.rmtree, folder)
    argv = [SIMULATOR, "nodes", count, master["address"], master["fingerprint"], token, folder]
    bench.start(argv, "simulator.log")
    wait_until(lambda: project.answering() == count, 1 + count / 5000)
    return project, empty


def processor_time(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")")[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def fleet(bench, count):
    floor = float(run(SIMULATOR, "floor", count))
    project, empty = simulate(bench, count)
    pid, is_judged = project.master()["pid"], count == 10_000
    ping = timed(lambda: project("ping"), 5)
    row(f"ping, {count:,}", ping, floor, "bare QUIC", "0.5x" if is_judged else "4 s")
    each = (memory(pid) - empty) / count
    row("the master's memory for each", each, target="60 KB" * is_judged, unit="KB")
    before = processor_time(pid)
    time.sleep(10)
    idle = (processor_time(pid) - before) / 10
    row("the idle master", idle, target="0.1" * is_judged, unit="of a core")
    for command in (["status"], ["key", "list"]):
        row(" ".join(command), timed(lambda command=command: project(*command), 3))

    # The simulator has not the cores for more handshakes at once than this.
    if not is_judged:
        return
    project.restart(bench)
    start, slowest = time.perf_counter(), 0
    while (bench.folder / "master.log").read_text().count('event="joined"') < count:
        time.sleep(0.5)
        slowest = max(slowest, timed(lambda: project("job", "list")))
    row("all back after kill -9", time.perf_counter() - start, target="30 s")
    row("the slowest `job list` meanwhile", slowest)
    assert project.answering() == count


def peers(bench):
    role = """vars.first = '{{lookup (peers "app") 0}}'
[file."/etc/peers"]
content = '{{#each (peers "app")}}{{id}} {{address}}{{/each}}'
[file."/etc/addresses"]
content = '{{join (pluck (peers "app") "address") ","}}'
[file.conf]
for_each = "{{range 1 20}}"
path = "/etc/{{item}}.conf"
content = '{{node.id}} {{vars.first.address}} {{len (peers "app")}}'
"""
    for count in (100, 1000):
        project, _ = simulate(bench, count, f"of-{count}")
        write(project.folder / "states/app.toml", role)
        project("apply")
        each = timed(lambda project=project: project("apply"), 3) / count
        row(f"unchanged apply with `peers` on {count:,}, for each node", each)


class Relay(asyncio.DatagramProtocol):
    """Between one minion and its master: 25 ms each way, and one packet in a hundred lost."""

    def __init__(self, master):
        self.master, self.minion, self.luck = master, None, random.Random(4510)

    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, data, source):
        self.minion = self.minion if source == self.master else source
        if self.luck.random() >= 0.01:
            destination = self.minion if source == self.master else self.master
            asyncio.get_running_loop().call_later(0.025, self.transport.sendto, data, destination)


def delay(bench):
    project, loop = Saltern.plain(bench), asyncio.new_event_loop()
    master = project.master()
    relay = Relay(("127.0.0.1", int(master["address"].split(":")[1])))
    loop.run_until_complete(loop.create_datagram_endpoint(lambda: relay, ("127.0.0.1", 0)))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    options = ["--master", "%s:%d" % relay.transport.get_extra_info("sockname"), "--id", "far"]
    options += ["--master-fingerprint", master["fingerprint"], "--data-dir", bench.folder / "data"]
    bench.start(
        [MINION, *options, "--token", project.json("token", "create")["token"]], "minion.log"
    )
    wait_until(project.answering)
    for count in (10, 1000, 5000):
        state = f'[file.f]\nfor_each = "{{{{range 1 {count}}}}}"\ncontent = "{{{{item}}}}"\n'
        write(
            project.folder / "states/app.toml",
            state + f'path = "{bench.folder}/out/{{{{item}}}}"\n',
        )
        project("apply")
        row(f"unchanged apply of {count:,} files, 50 ms away", timed(lambda: project("apply"), 7))
