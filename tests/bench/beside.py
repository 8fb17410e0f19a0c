"""The same work for Saltern, Salt and CFEngine, with a check that it came to the same."""

import json
import os
import random
import shutil

from rig import (
    MINION,
    SALTERN,
    TARGET,
    Saltern,
    contents,
    end,
    free_port,
    group_memory,
    memory,
    row,
    run,
    timed,
    wait_until,
    write,
)

LINES = "".join(f"setting_{number} = value {number}\n" for number in range(20))
FILES = """[file.conf]
for_each = "{{range 1 300}}"
path = "OUT/{{item}}.conf"
template = "conf.hbs"
"""
FILES_SLS = """{% for number in range(1, 301) %}
OUT/{{ number }}.conf:
  file.managed:
    - source: salt://conf.j2
    - template: jinja
    - makedirs: true
    - context: {number: {{ number }}}
{% endfor %}
"""
FILES_CF = """bundle agent main {
  vars: "number" slist => expandrange("[1-300]", 1);
  files: "OUT/$(number).conf" create => "true", template_method => "mustache", edit_defaults => plain,
    edit_template => "$(this.promise_dirname)/conf.mustache",
    template_data => parsejson('{"number": "$(number)"}');
}
body edit_defaults plain { edit_backup => "false"; }
"""
TREE = '[tree."OUT"]\nsource = "tree"\n'
TREE_CF = """bundle agent main { files: "OUT/." copy_from => same, depth_search => all; }
body copy_from same { source => "$(this.promise_dirname)/tree"; compare => "digest"; }
body depth_search all { depth => "inf"; }
"""


class Salt:
    def __init__(self, bench, count):
        self.bench, self.folder, self.count = bench, bench.folder / "salt", count
        self.states, ports = self.folder / "states", (free_port(), free_port())
        self.states.mkdir(parents=True)
        # A socket's path has to be short.
        self.sockets = f"/run/saltern-bench-{os.getpid()}"
        bench.stack.callback(shutil.rmtree, self.sockets, ignore_errors=True)
        master = {"interface": "127.0.0.1", "publish_port": ports[0], "ret_port": ports[1]}
        self.configure(
            "master", "master", auto_accept=True, file_roots={"base": [str(self.states)]}, **master
        )
        self.master = self.start("master", "master")
        self.minions = []
        for name in names(count):
            self.configure(name, "minion", id=name, master="127.0.0.1", master_port=ports[1])
            self.minions.append(self.start(name, "minion"))
        wait_until(lambda: self.answering() == count, 1)

    def configure(self, name, kind, **settings):
        folder = self.folder / name
        settings |= {"root_dir": str(folder), "sock_dir": f"{self.sockets}/{name}"}
        write(folder / kind, json.dumps(settings | {"enable_fqdns_grains": False}))

    def start(self, name, kind):
        program = TARGET / f"peers/salt/bin/salt-{kind}"
        return self.bench.start([program, "-c", self.folder / name], "salt.log")

    def __call__(self, *arguments, timeout=900, **options):
        salt = [TARGET / "peers/salt/bin/salt", "-c", self.folder / "master", "-t", timeout]
        return run(*salt, "--static", "--out=json", "*", *arguments, **options)

    def answering(self):
        return self("test.ping", timeout=5, codes=range(256)).count(": true")

    def out(self, node):
        return self.folder / node / "out"


def names(count):
    return [f"n-{number:02}" for number in range(1, count + 1)]


def both(bench, count):
    return Saltern.with_nodes(bench, count), Salt(bench, count) if bench.with_peers else None


def compare_applies(ours, salt, count, label, targets, state, sls, salt_times=3):
    """The first apply, and then, if there is a second target, one that changes nothing."""
    write(ours.folder / "states/app.toml", state.replace("OUT", "/out"))
    if salt:
        write(salt.states / "app.sls", sls.replace("OUT", str(salt.out("{{ grains.id }}"))))

    def clear(side):
        return lambda: [shutil.rmtree(side.out(it), ignore_errors=True) for it in names(count)]

    for kind, target in zip(("first", "unchanged"), targets):
        first = kind == "first"
        our_time = timed(lambda: ours("apply"), 7, clear(ours) if first else None)
        their_time = salt and timed(
            lambda: salt("state.apply", "app"), salt_times, clear(salt) if first else None
        )
        for node in names(count):
            made = contents(ours.out(node))
            assert made and (not salt or made == contents(salt.out(node)))
        row(f"{label}, {kind}", our_time, their_time, "Salt", target)


def compare_pings(ours, salt, count, target):
    assert ours.answering() == count and (not salt or salt.answering() == count)
    theirs = salt and timed(lambda: salt("test.ping"), 5)
    row(f"ping, {count}", timed(lambda: ours("ping"), 31), theirs, "Salt", target)


def compare_files(ours, salt, count, targets, salt_times=3):
    write(ours.folder / "states/conf.hbs", "node = {{node.id}}\nnumber = {{item}}\n" + LINES)
    if salt:
        write(salt.states / "conf.j2", "node = {{ grains.id }}\nnumber = {{ number }}\n" + LINES)
    label = f"300 templated files on {count}"
    compare_applies(ours, salt, count, label, targets, FILES, FILES_SLS, salt_times)


def write_tree(folder):
    for number in range(2000):
        write(folder / f"tree/{number // 100}/{number}", os.urandom(1024).hex())


def ping(bench):
    ours, salt = both(bench, 1)
    compare_pings(ours, salt, 1, "100x")
    master = Saltern.plain(bench, "plain")
    address, fingerprint = (master.master()[key] for key in ("address", "fingerprint"))
    options = ["--master", address, "--master-fingerprint", fingerprint, "--id", "one"]
    options += ["--token", master.json("token", "create")["token"]]
    minion = bench.start([MINION, *options, "--data-dir", bench.folder / "minion"], "minion.log")
    wait_until(master.answering)
    theirs = salt and group_memory(salt.minions[0])
    row("idle minion, proportional memory", memory(minion.pid), theirs, "Salt", "10x", "MB")
    row("the minion's binary", MINION.stat().st_size, target="under 10 MB", unit="MB")


def files(bench):
    compare_files(*both(bench, 1), 1, ("50x", "150x"))


def tree(bench):
    ours, salt = both(bench, 1)
    write_tree(ours.folder / "states")
    if salt:
        shutil.copytree(ours.folder / "states/tree", salt.states / "tree")
    sls = "OUT:\n  file.recurse:\n    - source: salt://tree\n"
    compare_applies(ours, salt, 1, "tree of 2,000 files", ("50x", "300x"), TREE, sls, 1)


def large(bench):
    ours, salt = both(bench, 1)
    state = '[file."OUT/large"]\nsource = "large"\n'
    sls = "OUT/large:\n  file.managed:\n    - source: salt://large\n    - makedirs: true\n"
    write(ours.folder / "states/app.toml", state.replace("OUT", "/out"))
    if salt:
        write(salt.states / "app.sls", sls.replace("OUT", str(salt.out("n-01"))))

    def measure(side, states, *command):
        """Each round's bytes are new to both the master and the node."""
        luck = random.Random(4510)

        def renew():
            shutil.rmtree(side.out("n-01"), ignore_errors=True)
            write(states / "large", luck.randbytes(128 << 20) + luck.randbytes(128 << 20))

        return timed(lambda: side(*command), 5, renew)

    our_time = measure(ours, ours.folder / "states", "apply")
    their_time = salt and measure(salt, salt.states, "state.apply", "app")
    made = contents(ours.out("n-01"))
    assert made and (not salt or made == contents(salt.out("n-01")))
    row("one 256 MiB file", our_time, their_time, "Salt", "4x")
    again = timed(lambda: ours("apply"), 5, lambda: shutil.rmtree(ours.out("n-01")))
    row("the same, once the master has it", again)


def local(bench):
    folder, outs = bench.folder, (bench.folder / "ours", bench.folder / "theirs")
    write(folder / "conf.hbs", "number = {{item}}\n" + LINES)
    write(folder / "conf.mustache", "number = {{number}}\n" + LINES)
    write_tree(folder)
    (folder / "cf/bin").mkdir(parents=True)
    env = os.environ | {"CFENGINE_TEST_OVERRIDE_WORKDIR": str(folder / "cf")}
    if bench.with_peers:
        (folder / "cf/bin/cf-promises").symlink_to(shutil.which("cf-promises"))
    ours = [SALTERN, "apply", "--local", folder / "app.toml", "--data-dir", folder / "data"]
    theirs = ["cf-agent", "--no-lock", "--file", folder / "app.cf"]
    cases = [
        ("300 templated files", FILES, FILES_CF, ("3x", "10x")),
        ("tree of 2,000 files", TREE, TREE_CF, ("", "5x")),
    ]
    for label, state, policy, targets in cases:
        write(folder / "app.toml", state.replace("OUT", str(outs[0])))
        write(folder / "app.cf", policy.replace("OUT", str(outs[1])))
        for kind, target in zip(("first", "unchanged"), targets):

            def measure(argv, out, kind=kind):
                clear = (
                    (lambda: shutil.rmtree(out, ignore_errors=True)) if kind == "first" else None
                )
                return timed(lambda: run(*argv, env=env), 7, clear)

            times = measure(ours, outs[0]), bench.with_peers and measure(theirs, outs[1])
            assert contents(outs[0]) and (not times[1] or contents(outs[0]) == contents(outs[1]))
            row(f"{label}, local, {kind}", *times, "CFEngine", target)


def fleet(bench):
    ours, salt = both(bench, 50)
    compare_pings(ours, salt, 50, "200x")
    assert ours("--json", "run", "*", "--", "uptime").count("load average") == 50
    assert not salt or salt("cmd.run", "uptime").count("load average") == 50
    theirs = salt and timed(lambda: salt("cmd.run", "uptime"), 3)
    row(
        "run uptime, 50", timed(lambda: ours("run", "*", "--", "uptime"), 11), theirs, "Salt", "30x"
    )
    theirs = salt and group_memory(salt.master)
    row("master with 50, memory", memory(ours.master()["pid"]), theirs, "Salt", "10x", "MB")

    def ours_return():
        ours.restart(bench)
        wait_until(lambda: ours.answering() == 50, 0.02)

    def theirs_return():
        end(salt.master)
        salt.master = salt.start("master", "master")
        wait_until(lambda: salt.answering() == 50)

    theirs = salt and timed(theirs_return)
    row("50 answer again after kill -9", timed(ours_return, 3), theirs, "Salt", "6x")
    compare_files(ours, salt, 50, ("50x",), 1)
