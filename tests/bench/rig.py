"""Processes, timing, and the rows of the table."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
TARGET = REPOSITORY / "target"
SALTERN = TARGET / "release/saltern"
MINION = TARGET / f"release/saltern-minion-{os.uname().machine}"


@dataclass
class Bench:
    folder: Path
    stack: contextlib.ExitStack
    with_peers: bool

    def start(self, argv, log, **options):
        """The process, with all that it starts, ends with the workload."""
        output = self.stack.enter_context(open(self.folder / log, "a"))
        process = subprocess.Popen(
            list(map(str, argv)), stdout=output, stderr=output, start_new_session=True, **options
        )
        self.stack.callback(end, process)
        return process


def end(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run(*argv, codes=(0,), **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode in codes, f"{argv}: {done.stdout[-2000:]}{done.stderr[-2000:]}"
    return done.stdout


def peak_memory(*argv, **options):
    """Of its largest process."""
    return int(run("python3", "-S", "-c", PEAK, *argv, **options).split()[-1]) * 1024


PEAK = """import os, sys
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print("", usage.ru_maxrss)
sys.exit(bool(status))"""


def timed(work, times=1, before=None):
    samples = []
    for _ in range(times):
        if before:
            before()
            os.sync()
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def wait_until(holds, pause=0.05):
    deadline = time.time() + 900
    while not holds():
        assert time.time() < deadline, "gave up waiting"
        time.sleep(pause)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def contents(folder):
    return {it.relative_to(folder): it.read_bytes() for it in folder.rglob("*") if it.is_file()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def memory(pid, field="Pss:"):
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split(field)[1].split()[0]) * 1024


def group_memory(process):
    total = 0
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            total += memory(entry.name) if os.getpgid(int(entry.name)) == process.pid else 0
    return total


def shown(value, unit):
    if value is None:
        return ""
    if unit == "s":
        return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.3g} ms"
    return {"MB": f"{value / 2**20:.1f} MB", "KB": f"{value / 2**10:.0f} KB"}.get(
        unit, f"{value:.3g} {unit}"
    )


def row(label, ours, theirs=None, beside="", target="", unit="s"):
    ratio = f"{theirs / ours:.1f}x" if theirs else ""
    other = f"{beside} {shown(theirs, unit)}" if theirs else ""
    print(f"| {label} | {shown(ours, unit)} | {other} | {ratio} | {target} |", flush=True)


class Saltern:
    """A project, whose nodes have the role `app`."""

    def __init__(self, bench, cluster, name="saltern", env=None):
        self.folder, self.env = bench.folder / name, env
        write(self.folder / "cluster.toml", f'name = "bench"\n{cluster}')
        write(self.folder / "states/app.toml", "")
        bench.stack.callback(self, "master", "stop")
        bench.stack.callback(self, "down", "--yes", "--delete-data")

    @classmethod
    def with_nodes(cls, bench, count, name="saltern"):
        project = cls(bench, f'[pool.n]\ncount = {count}\nroles = ["app"]\n', name)
        project("up", "--yes")
        return project

    @classmethod
    def plain(cls, bench, name="saltern"):
        listen = f'master.listen = "127.0.0.1:{free_port()}"\n'
        project = cls(bench, listen + '[[assign]]\ntarget = "*"\nroles = ["app"]\n', name)
        project("up", "--yes")
        return project

    def __call__(self, *arguments, **options):
        return run(SALTERN, "-C", self.folder, *arguments, env=self.env, **options)

    def json(self, *arguments, **options):
        return json.loads(self("--json", *arguments, **options))

    def master(self):
        return self.json("status", "nobody")["master"]

    def out(self, node):
        return self.folder / f".saltern/nodes/{node}/root/out"

    def restart(self, bench):
        """Kills the master, and starts another."""
        os.kill(self.master()["pid"], signal.SIGKILL)
        with open(self.folder / ".saltern/master.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
        bench.start([SALTERN, "-C", self.folder, "master"], "master.log")

    def answering(self):
        nodes = self.json("ping", codes=(0, 1)).get("nodes", {})
        return sum(node["status"] == "ok" for node in nodes.values())
