"""One user's trivial job, from submission to Outputready, beside another user's costliest inputs.

NEIGHBOUR_CASES, a list of words with commas, picks the cases whose names have one of them.
"""

import contextlib
import multiprocessing
import os
import time
import xmlrpc.client
from collections.abc import Callable, Iterable
from statistics import median

from dirac_wms.client import Client
from dirac_wms.core.errors import WmsError
from scripts.benchmarks.harness import TRUE, run_to_the_end, seconds, serving, show
from tests.support.costly import BACKTRACKING, listing

# Waiting for a slot is a matter of fair share, so most of these jobs fit nowhere.
NOWHERE = TRUE + 'Tags = "nowhere";'
_SAMPLES, _LONGEST_SECONDS = 20, 40
# Long enough for the server to forget that this user was there.
_PAUSE_SECONDS = 0.35
_UPLOAD = "the-files-that-patterns-match"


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


def store(ana: Client, names: Iterable[str]) -> None:
    ana.session.call("beginUpload", upload=_UPLOAD, target="/c/raw/")
    count = 0
    for count, name in enumerate(names, 1):  # noqa: B007
        ana.session.call("addToUpload", upload=_UPLOAD, name=name, data="eA==")
    ana.session.call("finishUpload", upload=_UPLOAD, count=count)


def backtracking(ana: Client) -> None:
    for n in range(10**6):
        submit(ana, f"{TRUE} {BACKTRACKING} Memory = {n + 1};")


def patterns(ana: Client) -> None:
    submit(ana, f"{NOWHERE} InputData = {listing(f'/c/raw/*_{n:04}_*.root' for n in range(2000))};")


def large_lists(ana: Client) -> None:
    values = listing(f"/data/run/some/long/path/file_{n:07}.root" for n in range(255_000))
    for job in [submit(ana, f'{NOWHERE} Arguments = "%s"; Parameters = {values};') for _ in range(3)]:
        await_split(ana, job)


def many_queues(ana: Client) -> None:
    await_split(ana, submit(ana, TRUE + "Parameters = 20000; Requirements = other.Memory == -%(index)s - 1;"))


def chain(ana: Client) -> None:
    edges = ",".join(f"{{n{n}, n{n + 1}}}" for n in range(19_999))
    job = await_split(
        ana, submit(ana, f'{NOWHERE} Type = "dag"; {nodes(20_000)} Dependencies = {{{edges}}};')
    )
    repeat(lambda: (ana.kill(job + 1), time.sleep(5), ana.reschedule(job + 1), time.sleep(5)))


def bulk_commands(ana: Client) -> None:
    job = await_split(ana, submit(ana, NOWHERE + "Parameters = 50000;"))
    repeat(lambda: (ana.hold(job), ana.release(job)))


def archiving(ana: Client) -> None:
    job = await_split(ana, submit(ana, NOWHERE + "Parameters = 100000;"))
    ana.kill(job)
    ana.delete(job)


def searches(ana: Client) -> None:
    job = await_split(ana, submit(ana, NOWHERE + "Parameters = 50000;"))
    call = ana.session.call
    repeat(lambda: (call("listJobs", parent=job, limit=10_000), call("getJobHistory", ids=[job])))


def why(ana: Client) -> None:
    job = await_split(ana, submit(ana, NOWHERE + 'Parameters = 2000; ParameterStep = 1; Memory = "%s";'))
    repeat(lambda: ana.session.call("getWhy", id=job))


def xml_rpc(ana: Client) -> None:
    endpoint = ana.session.connection.endpoint
    proxy = xmlrpc.client.ServerProxy(
        f"{endpoint.url}/RPC2", headers=[("Authorization", f"Bearer {endpoint.token}")]
    )
    repeat(lambda: proxy.getJobs(list(range(10**6, 2 * 10**6))))


def long_lines(ana: Client) -> None:
    line = "%s " * 100_000
    ana.wait(submit(ana, f'{TRUE} Parameters = 300; MaxRunning = 2; Arguments = "{line}";'))


def repeating(operation: str, **arguments: Callable[[], object]) -> Callable[[Client], None]:
    def load(ana: Client) -> None:
        values = {name: make() for name, make in arguments.items()}
        repeat(lambda: ana.session.call(operation, **values))

    return load


CASES: dict[str, Callable[[Client], None]] = {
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
    "archiving 100,000 jobs": archiving,
    "searches and histories": searches,
    "`why` on many queues": why,
    "5,000,000 ids in JSON": repeating("getJobs", ids=lambda: list(range(10**6, 6 * 10**6))),
    "1,000,000 ids in XML-RPC": xml_rpc,
    "100,000 placeholders on a command line": long_lines,
    "a list of 200,000 sites": repeating(
        "submit", jdl=lambda: f"{TRUE} Site = {listing(f'site{n}' for n in range(200_000))};"
    ),
}


def measure(name: str, load: Callable[[Client], None]) -> None:
    with serving() as cluster:
        cluster.start_agent(slots=4)
        url, token = cluster.endpoint.url, cluster.client.create_token("ana")
        if load is patterns:
            with Client(url, token) as ana:
                store(ana, (f"/c/raw/run_{n % 2000:04}_{n}.root" for n in range(20_000)))

        def sample() -> float:
            time.sleep(_PAUSE_SECONDS)
            return seconds(lambda: run_to_the_end(cluster, TRUE))

        sample()
        idle = median(sample() for _ in range(_SAMPLES))
        other = multiprocessing.get_context("fork").Process(target=lambda: load(Client(url, token)))
        other.start()
        beside, end = list[float](), time.monotonic() + _LONGEST_SECONDS
        while len(beside) < _SAMPLES or (other.is_alive() and time.monotonic() < end):
            beside.append(sample())
        if other.exitcode:
            raise SystemExit(f"the load of {name} failed")
        other.kill()
        other.join()
    ratio = median(beside) / idle
    show(f"beside {name}", f"{ratio:.1f}x {idle * 1000:.0f} ms; worst {max(beside):.2f} s", "3x", ratio <= 3)


def run() -> None:
    words = os.environ.get("NEIGHBOUR_CASES", "").split(",")
    for name, load in CASES.items():
        if any(word in name for word in words):
            measure(name, load)
