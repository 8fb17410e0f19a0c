"""Every command and resource type at a usual size and at ten times that, and a Presto cluster."""

import os
import subprocess
import time

from rig import REPOSITORY, SALTERN, Saltern, memory, peak_memory, row, run, timed, write

KINDS = {
    "file": 'path = "/out/{{item}}"\ncontent = "{{item}}"',
    "dir": 'path = "/out/{{item}}"',
    "link": 'path = "/out/{{item}}"\ntarget = "/"',
    "edit": 'path = "/out/{{item}}"\nline = "x"\ncreate = true',
    "cron": 'name = "job{{item}}"\nschedule = "@daily"\nrun = "true"',
    "cmd": 'run = "touch {{item}}"\ncreates = "/{{item}}"',
    "check": 'command = ["true"]',
    "tree": 'path = "/out/{{item}}"\nsource = "tree"',
    "archive": 'path = "/out/{{item}}"\nsource = "tree.tar"',
    "git": 'path = "/out/{{item}}"\nurl = "REPOSITORY"',
    "service": 'name = "s{{item}}"\ncommand = ["sleep", "1000"]',
}
SYSTEM_KINDS = {
    "group": 'name = "g{{item}}"',
    "user": 'name = "u{{item}}"',
    "pkg": 'name = "p{{item}}"',
    "sysctl": 'name = "net.ipv4.conf.v{{item}}.forwarding"\nvalue = "1"',
    "mount": 'path = "/mnt/{{item}}"\ndevice = "tmpfs"\nfilesystem = "tmpfs"',
    "repo": 'name = "r{{item}}"\nurl = "file:///srv/r{{item}}"\nunsigned = true',
}
MACHINE = """
mount --bind /proc/sys/net /proc/sys/net; mount -o remount,bind,rw /proc/sys/net
cd /srv/debian; mkdir -p p/DEBIAN
for n in $(seq 55); do
    ip link add "v$n" type veth peer "w$n"
    printf '%s\\n' "Package: p$n" Version:1 Architecture:all Maintainer:b Description:b >p/DEBIAN/control
    dpkg-deb --build p "p$n.deb"
done
apt-ftparchive packages . >Packages
"""


def commands(bench):
    row("--help", timed(lambda: run(SALTERN, "--help"), 51), target="5 ms")
    write(bench.folder / "small", os.urandom(1 << 20))
    cases = ["check", "plan", "status", "key list", "job list", "facts", "history", "graph"]
    cases = [it.split() for it in cases] + [["copy", bench.folder / "small", "*:/small"]]
    times = []
    for count in (5, 50):
        project = Saltern.with_nodes(bench, count, f"of-{count}")
        write(
            project.folder / "states/app.toml",
            '[file.it]\nfor_each = "{{range 1 30}}"\n' + KINDS["file"],
        )
        project("apply")
        times.append([timed(lambda p=project, case=case: p(*case), 5) for case in cases])
        times[-1].append(timed(lambda project=project: project("down", "--yes")))
    for case, small, large in zip([*cases, ["down"]], *times):
        row(
            f"{' '.join(map(str, case[:2] if len(case) == 2 else case[:1]))}, 5 nodes",
            small,
            large,
            "50:",
        )

    project, peaks = Saltern.with_nodes(bench, 1), []
    for size in (64, 640):
        run("dd", "if=/dev/urandom", f"of={bench.folder}/large", "bs=1M", f"count={size}")
        peak = peak_memory(
            SALTERN, "-C", project.folder, "copy", bench.folder / "large", "*:/large"
        )
        peaks.append(peak + memory(project.master()["pid"], "Rss:"))
    row("copy of 64 MiB, memory of command line and master", *peaks, "640 MiB:", unit="MB")


def resources(bench):
    origin = bench.folder / "origin"
    for number in range(10):
        write(origin / f"tree/{number}", str(number))
    run(
        "sh",
        "-c",
        "tar cf tree.tar tree; git init; git add .; git -c user.name=b -c user.email=b commit -m b",
        cwd=origin,
    )
    for kind, keys in KINDS.items():
        usual, times = 3 if kind in ("git", "service") else 100, []
        for count in (usual, 10 * usual):
            project = Saltern.with_nodes(bench, 1, f"{kind}-{count}")
            run("cp", "-r", origin / "tree", origin / "tree.tar", project.folder / "states")
            state = f'[{kind}.it]\nfor_each = "{{{{range 1 {count}}}}}"\n{keys}\n'
            write(project.folder / "states/app.toml", state.replace("REPOSITORY", str(origin)))
            times.append([timed(lambda project=project: project("apply"), n) for n in (1, 3)])
        for label, small, large in zip(("first", "unchanged"), *times):
            row(f"{usual} of `{kind}`, {label}", small, large, f"{10 * usual}:")


def on_machine(bench):
    """The types that change a system, with `apply --local` in a container that has no network."""
    env = os.environ | {"CONTAINERS_CONF": str(REPOSITORY / "tests/ec2-standin/containers.conf")}
    image = run(REPOSITORY / "tests/node-image.sh").strip()
    options = ["--network=none", "--cap-add=SYS_ADMIN,NET_ADMIN", f"-v{SALTERN}:/bin/saltern:ro"]
    name = run("podman", "run", "--detach", *options, image, "sleep", "infinity", env=env).strip()
    bench.stack.callback(run, "podman", "rm", "--force", "--time=0", name, env=env)

    def sh(script):
        return run("podman", "exec", name, "bash", "-ec", script, env=env)

    def apply():
        """Timed inside, which leaves Podman's own time out."""
        return float(
            sh("TIMEFORMAT=%R; { time saltern apply --local /it.toml >&3; } 3>&2 2>&1").split()[-1]
        )

    sh(MACHINE)
    for kind, keys in SYSTEM_KINDS.items():
        times = []
        for numbers in ("1 5", "6 55"):
            sh(
                f"cat >/it.toml <<'END'\n[{kind}.it]\nfor_each = '{{{{range {numbers}}}}}'\n{keys}\nEND"
            )
            times.append([apply(), apply()])
        for label, small, large in zip(("first", "unchanged"), *times):
            row(f"5 of `{kind}`, {label}", small, large, "50:")


def presto(bench):
    project = Saltern(bench, "")
    write(
        project.folder / "cluster.toml", (REPOSITORY / "examples/presto/cluster.toml").read_text()
    )
    project("set", *run(REPOSITORY / "scripts/presto-archives.sh").split())
    start, moments = time.perf_counter(), {}
    argv = [SALTERN, "-C", project.folder, "up", "--yes"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as up:
        for line in up.stderr:
            for event in ("service:presto", "healthy"):
                if event in line:
                    moments[line.split("-")[0], event] = time.perf_counter()
    whole = time.perf_counter() - start
    assert up.returncode == 0
    starts = sum(
        moments[it, "healthy"] - moments[it, "service:presto"] for it in ("coordinator", "worker")
    )
    row("Presto's `up`, less the time that Presto takes to start", whole - starts, whole, "in all")
