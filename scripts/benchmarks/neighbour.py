"""One user's trivial job, from submission to Outputready, beside another user's costliest inputs.

NEIGHBOUR_CASES, a list of words with commas, picks the cases whose names have one of them.
"""

import contextlib
import multiprocessing
import os
import sqlite3
import threading
import time
import xmlrpc.client
from collections.abc import Callable, Iterator
from statistics import median

from dirac_wms.client import Client, live
from dirac_wms.core.errors import WmsError
from scripts.benchmarks.harness import TRUE, run_to_the_end, seconds, serving, show
from tests.support.cluster import Cluster
from tests.support.costly import BACKTRACKING, listing

# Waiting for a slot is a matter of fair share, so most of these jobs fit nowhere.
NOWHERE = TRUE + 'Tags = "nowhere";'
_IDLE_SAMPLES, _FEWEST_SAMPLES, _LONGEST_SECONDS = 9, 5, 12
# Long enough for the server to forget that this user was there.
_PAUSE_SECONDS = 0.35

# A load prepares, yields once, and then does what is measured.
Load = Callable[[Client], Iterator[None]]


def submit(ana: Client, jdl: str, **options: object) -> int:
    return ana.session.call("submit", jdl=jdl, **options)["job"]["JobID"]


def repeat(action: Callable[[], object]) -> None:
    while True:
        with contextlib.suppress(WmsError, xmlrpc.client.Fault):
            action()


def await_split(ana: Client, job: int) -> int:
    while ana.status(job)[0]["MinorStatus"] == "Being split":
        time.sleep(0.5)
    return job


def nodes(count: int, form: str = "n{0} = [Arguments = {0}];") -> str:
    return f"Nodes = [{''.join(map(form.format, range(count)))}];"


def store(cluster: Cluster, ana: Client, count: int) -> None:
    """Catalogue files that all have one replica, since writing each would take minutes."""
    ana.session.call("putData", name="/c/first", data="eA==")
    with contextlib.closing(sqlite3.connect(cluster.state / "jobs.db", timeout=60)) as db, db:
        db.executemany(
            "INSERT INTO catalogue SELECT NULL, ?, owner, owner_group, size, sha256, 0, 0, created_at"
            " FROM catalogue WHERE id = 1",
            ([f"/c/raw/run_{n % 2000:04}_{n}.root"] for n in range(count)),
        )
        db.execute(
            "INSERT INTO replicas SELECT id, element, path, 0, state FROM catalogue, replicas"
            " WHERE id > 1 AND file_id = 1"
        )


def run_script(ana: Client, line: str, rest: str = "") -> int:
    job = submit(ana, f'Executable = "/bin/sh"; Arguments = {listing(["-c", line])}; {rest}')
    if (record := ana.wait(job)[0])["Status"] != "Outputready":
        raise SystemExit(f"a benchmark's job ended as {record}")
    return job


def backtracking(ana: Client) -> Iterator[None]:
    yield
    for n in range(10**6):
        submit(ana, f"{TRUE} {BACKTRACKING} Memory = {n + 1};")


def patterns(ana: Client) -> Iterator[None]:
    jdl = f"{NOWHERE} InputData = {listing(f'/c/raw/*_{n:04}_*.root' for n in range(2000))};"
    yield
    while True:
        job = submit(ana, jdl)
        while ana.status(job)[0]["Status"] == "Ready":
            time.sleep(0.2)


def large_lists(ana: Client) -> Iterator[None]:
    values = listing(f"/data/run/some/long/path/file_{n:07}.root" for n in range(255_000))
    yield
    for job in [submit(ana, f'{NOWHERE} Arguments = "%s"; Parameters = {values};') for _ in range(3)]:
        await_split(ana, job)


def many_queues(ana: Client) -> Iterator[None]:
    yield
    await_split(ana, submit(ana, TRUE + "Parameters = 20000; Requirements = other.Memory == -%(index)s - 1;"))


def chain(ana: Client) -> Iterator[None]:
    edges = ",".join(f"{{n{n}, n{n + 1}}}" for n in range(19_999))
    yield
    job = await_split(
        ana, submit(ana, f'{NOWHERE} Type = "dag"; {nodes(20_000)} Dependencies = {{{edges}}};')
    )
    repeat(lambda: (ana.kill(job + 1), time.sleep(5), ana.reschedule(job + 1), time.sleep(5)))


def bulk_commands(ana: Client) -> Iterator[None]:
    job = await_split(ana, submit(ana, NOWHERE + "Parameters = 50000;"))
    yield
    repeat(lambda: (ana.hold(job), ana.release(job)))


def archiving(ana: Client) -> Iterator[None]:
    job = await_split(ana, submit(ana, NOWHERE + "Parameters = 50000;"))
    ana.kill(job)
    yield
    ana.delete(job)
    while ana.session.call("listJobs", limit=1):
        time.sleep(1)


def searches(ana: Client) -> Iterator[None]:
    job = await_split(ana, submit(ana, NOWHERE + "Parameters = 50000;"))
    call = ana.session.call
    yield
    repeat(lambda: (call("listJobs", parent=job, limit=10_000), call("getJobHistory", ids=[job])))


def why(ana: Client) -> Iterator[None]:
    job = await_split(ana, submit(ana, NOWHERE + 'Parameters = 2000; ParameterStep = 1; Memory = "%s";'))
    yield
    repeat(lambda: ana.session.call("getWhy", id=job))


def xml_rpc(ana: Client) -> Iterator[None]:
    endpoint = ana.session.connection.endpoint
    proxy = xmlrpc.client.ServerProxy(
        f"{endpoint.url}/RPC2", headers=[("Authorization", f"Bearer {endpoint.token}")]
    )
    yield
    repeat(lambda: proxy.getJobs(list(range(10**6, 2 * 10**6))))


def long_lines(ana: Client) -> Iterator[None]:
    line = "%s " * 100_000
    yield
    ana.wait(submit(ana, f'{TRUE} Parameters = 300; MaxRunning = 2; Arguments = "{line}";'))


def short_jobs(ana: Client) -> Iterator[None]:
    job = await_split(ana, submit(ana, TRUE + "Parameters = 20000;"))
    yield
    ana.wait(job)


def many_outputs(ana: Client) -> Iterator[None]:
    yield
    while True:
        run_script(ana, "seq 3000 | xargs touch", 'OutputData = "*[0-9]";')


def many_inputs(ana: Client) -> Iterator[None]:
    yield
    run_script(ana, "true", 'InputData = "/c/raw/*"; Parameters = 100; MaxRunning = 2;')


def huge_log(ana: Client) -> Iterator[None]:
    job = run_script(ana, "seq 10000000")
    endpoint = ana.session.connection.endpoint

    def follow() -> None:
        with Client(endpoint.url, endpoint.token) as own:
            repeat(lambda: sum(1 for _ in live.follow(own, job)))

    yield
    for _ in range(3):
        threading.Thread(target=follow, daemon=True).start()
    follow()


def repeating(operation: str, **arguments: Callable[[], object]) -> Load:
    def load(ana: Client) -> Iterator[None]:
        values = {name: make() for name, make in arguments.items()}
        yield
        repeat(lambda: ana.session.call(operation, **values))

    return load


CASES: dict[str, Load] = {
    "regular expressions that backtrack": backtracking,
    "2,000 patterns over 20,000 files": patterns,
    "three campaigns of 11.5 MB": large_lists,
    "collections of 100,000 nodes": repeating("submit", jdl=lambda: NOWHERE + nodes(100_000)),
    "20,000 queues": many_queues,
    "a chain of 20,000 nodes": chain,
    "100,000 input files": repeating(
        "submit", jdl=lambda: f"{NOWHERE} InputData = {listing(f'/c/none/{n}' for n in range(100_000))};"
    ),
    "hold and release of 50,000 jobs": bulk_commands,
    "archiving 50,000 jobs": archiving,
    "searches and histories": searches,
    "`why` on many queues": why,
    "5,000,000 ids in JSON": repeating("getJobs", ids=lambda: list(range(10**6, 6 * 10**6))),
    "1,000,000 ids in XML-RPC": xml_rpc,
    "100,000 placeholders on a command line": long_lines,
    "a list of 200,000 sites": repeating(
        "submit", jdl=lambda: f"{TRUE} Site = {listing(f'site{n}' for n in range(200_000))};"
    ),
    "20,000 short jobs": short_jobs,
    "staging out 3,000 files a job": many_outputs,
    "staging in 3,000 files a job": many_inputs,
    "four followers of a huge log": huge_log,
}
_FILES: dict[Load, int] = {patterns: 20_000, many_inputs: 3000}


def measure(name: str, load: Load) -> None:
    with serving() as cluster:
        cluster.start_agent(slots=4)
        url, token = cluster.endpoint.url, cluster.client.create_token("ana")
        if load in _FILES:
            with Client(url, token) as ana:
                store(cluster, ana, _FILES[load])
        processes = multiprocessing.get_context("fork")
        prepared = processes.Event()

        def sample() -> float:
            time.sleep(_PAUSE_SECONDS)
            return seconds(lambda: run_to_the_end(cluster, TRUE))

        def work() -> None:
            for _ in load(Client(url, token)):
                prepared.set()

        sample()
        idle = median(sample() for _ in range(_IDLE_SAMPLES))
        other = processes.Process(target=work, daemon=True)
        other.start()
        while other.is_alive() and not prepared.wait(0.1):
            pass
        beside, end = list[float](), time.monotonic() + _LONGEST_SECONDS
        while other.is_alive() and (len(beside) < _FEWEST_SAMPLES or time.monotonic() < end):
            beside.append(sample())
        if other.exitcode or not beside:
            raise SystemExit(f"the load of {name} failed")
        other.kill()
        other.join()
    ratio = median(beside) / idle
    figure = f"{ratio:.1f}x {idle * 1000:.0f} ms; max {max(beside):.2f} s of {len(beside)}"
    show(f"beside {name}", figure, "3x", ratio <= 3)


def run() -> None:
    words = os.environ.get("NEIGHBOUR_CASES", "").split(",")
    for name, load in CASES.items():
        if any(word in name for word in words):
            measure(name, load)
