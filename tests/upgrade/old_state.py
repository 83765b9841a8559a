"""Does a user's work through a release's own command line, and notes what that release says of it."""

import random
from types import SimpleNamespace

from tests.support.cluster import until

# Too large to be kept in the database, so it goes to the sandbox store.
LARGE = random.Random(0).randbytes(60_000).hex()
SETTINGS = ("poll_seconds=0.1",)
# Only an agent that starts after the upgrade serves it.
LATER = 'Site = "later";'
SAMPLE = """#!/bin/sh
seq $1 $(($1 + $2 - 1)) >events.txt
printf 'event,square\\n%d,%d\\n' $1 $(($1 * $1)) >table.csv
printf "\\\\377$1" >blob.bin
printf $2 >count.txt
echo "from $1"
"""
EVENTS = """Executable = "sample.sh"; Arguments = "%(FirstEvent)s %(NbEvents)s";
    Splittable = true; NbEvents = 60; EventsPerJob = 10;
    OutputSandbox = {"events.txt", "table.csv", "blob.bin", "count.txt"};"""


def sh(script, attributes=""):
    return f'Executable = "/bin/sh"; Arguments = {{"-c", "{script}"}}; {attributes}'


def dag(attributes):
    return f"""Type = "DAG"; Executable = "/bin/sh"; Nodes = [
        a = [description = [Arguments = {{"-c", "echo made >a.txt"}}; OutputSandbox = {{"a.txt"}}]];
        b = [description = [Arguments = {{"-c", "cat a.txt"}}; {attributes}
            InputSandbox = {{root.nodes.a.description.OutputSandbox[0]}}]]];"""


def sample(folder):
    split = "Splittable = true; NbEvents = 20; EventsPerJob = 10;"
    script = "seq %(FirstEvent)s $((%(FirstEvent)s + 9)) >e.txt"
    return sh(script, f'{split} OutputData = "e.txt"; OutputPath = "{folder}";')


# These end before the upgrade.
ENDED = {
    "finished": sh(
        "cp large copy; echo small >small", 'InputSandbox = "large"; OutputSandbox = {"copy", "small"};'
    ),
    "failed": sh("echo why >&2; exit 3"),
    "archived": sh("cat large", 'InputSandbox = "large";'),
    "merged": EVENTS,
    "archived_campaign": sh("echo %s", "Parameters = {7, 8}; Merge = true;"),
    "dag": dag(""),
    "producer": sh("cat raw.txt raw.txt >twice.txt", 'InputData = "/old/raw.txt"; OutputData = "twice.txt";'),
    "sample": sample("/old/once"),
    "archived_sample": sample("/old/archived"),
    "doubled": sample("/old/doubled"),
    "doubled_again": sample("/old/doubled"),
}
# Today's `submit` refuses these, or would give them another meaning.
REFUSED_TODAY = {
    "output_file": 'OutputFile = {"never.root"};',
    "misspelt": 'OutputSandbx = {"x"};',
    "first_event": 'FirstEvent = "x";',
    "now_known": 'Prologue = "none"; ValidationCommand = "/bin/false"; Requirements = Prologue == "none";',
    "comma": 'OutputSandbox = "a,b";',
    "encoded": 'ExecutionEnvironment = {"V=a%20b"};',
}
# These wait through the upgrade.
WAITING = {
    "waiting": sh("cat large", f'InputSandbox = "large"; {LATER}'),
    "half_dag": dag(LATER),
    "consumer": sh("cat *.txt", 'InputData = {"/old/later/*.txt"};'),
    "max_ram": f'Executable = "/bin/true"; MaxRAM = 4; {LATER}',
    **{name: sh("touch a,b; echo ran$V", f"{text} {LATER}") for name, text in REFUSED_TODAY.items()},
}
# Of each, the first four subjobs run before the upgrade, with the merges that need only those.
HALF_DONE = {
    "half_campaign": EVENTS,
    "half_tree": f"{EVENTS} MergeFanIn = 2;",
    "half_data": sh(
        "echo %s >o.txt", 'Parameters = {0, 1, 2, 3, 4, 5}; OutputData = "o.txt"; OutputPath = "/old/half";'
    ),
}


def submit(cluster, texts, *options):
    files = [cluster.write(f"{name}.jdl", text) for name, text in texts.items()]
    return dict(zip(texts, (job["JobID"] for job in cluster.json("submit", *files, *options)), strict=True))


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def account_of(cluster, ids, folder):
    """What the commands say of jobs that have ended. Their output goes to `folder`."""
    said = {command: cluster.json(command, *ids) for command in ("status", "history", "parameters")}
    cluster.cli("output", *ids, "-D", folder / "output")
    cluster.cli("output", *ids, "--subjobs", "-D", folder / "subjobs")
    return said, files_in(folder)


def make(cluster, databases, backups):
    """Leaves the server and an agent running. `databases` are the settings that name them."""
    cluster.start_server(*SETTINGS, *databases)
    agent = cluster.start_agent(slots=4, trust=None)
    cluster.write("large", LARGE)
    cluster.write("sample.sh", SAMPLE)
    cluster.cli("data", "put", cluster.write("raw.txt", "raw\n"), "/old/raw.txt")
    login = cluster.json("token", "create", "ana", "--group", "lhcb", "--login")["Login"]
    revoked = cluster.json("token", "create", "bob")["Token"]
    cluster.cli(
        "token", "revoke", *(t["TokenID"] for t in cluster.json("token", "list") if t["Owner"] == "bob")
    )
    cluster.cli("login", stdin=login)

    # A job that a pilot takes ahead may be handed back behind slow merges, which counts as an attempt. So
    # those that must have only one start before the merges, or after them.
    gate = f"echo up >{cluster.work}/up; until [ -e {cluster.work}/gate ]; do sleep 0.1; done; cat large"
    ids = submit(cluster, {"running": sh(gate, 'InputSandbox = "large";')})
    ids |= submit(cluster, ENDED, "--request-id", "ended") | submit(cluster, WAITING)
    ids |= submit(cluster, {"held": sh("echo freed"), **HALF_DONE}, "--hold")
    first = [f"{ids[name] + 1}-{ids[name] + 4}" for name in HALF_DONE]
    # Not through today's client, which sends no token to a server that can't prove itself.
    parents = [ids[name] for name in HALF_DONE]
    until(
        lambda: all(sum(p["Subjobs"].values()) >= 6 for p in cluster.json("status", *parents)), "the subjobs"
    )
    early_merges = f"{ids['half_tree'] + 7}-{ids['half_tree'] + 8}"
    ended = [ids[name] for name in ENDED]
    cluster.cli("wait", *ended, ids["half_dag"] + 1, code=1)
    cluster.cli("release", *first, early_merges)
    cluster.cli("wait", *first, early_merges)
    cluster.await_file("up")
    cluster.cli("delete", *(ids[name] for name in ENDED if name.startswith("archived")))

    unended = [job for job in ids.values() if job not in ended]
    old = SimpleNamespace(ids=ids, ended=ended, unended=unended, agent=agent, revoked=revoked)
    old.said, old.files = account_of(cluster, ended, cluster.folder / "before")
    old.states = cluster.json("status", *unended)
    old.catalogue, old.tokens = cluster.json("data", "ls"), cluster.json("token", "list")
    cluster.cli("db", "backup", backups, "--state", cluster.state, *(f"--set={url}" for url in databases))
    return old
