"""The portal with a million jobs: how long each page takes, and what 50 open overview pages cost matching."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Iterator
from statistics import median
from urllib.parse import quote

import sqlalchemy as sa

from dirac_wms.db.counters import counter
from dirac_wms.db.database import Database, Transaction
from dirac_wms.db.tables.summary_tables import job_samples, sum_editions
from dirac_wms.services.monitoring.search_index import FEW_CHANGES
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.transport import Connection
from scripts.benchmarks.harness import TRUE, cpu_seconds, lacks_mariadb, seconds, serving, show
from scripts.benchmarks.load import Pilot, flat_out
from scripts.benchmarks.million import RoomyMariaDB
from scripts.benchmarks.past_week import CAMPAIGN, CAUSES, OWNERS, SITES, PastWeek
from tests.support.cluster import Cluster
from tests.support.portal import Visitor

JOBS = int(os.environ.get("PORTAL_JOBS", 1_000_000))
DATABASES = os.environ.get("PORTAL_DATABASES", "sqlite,mariadb").lower()
WAITING, CAMPAIGNS, PILOTS = JOBS * 2 // 5, 96, 500
OPEN_PAGES, ROUNDS, ROUND_SECONDS = 50, 8, 3
TARGET_SECONDS = 0.3
WISHES = ("", "Memory = 2000;", "Priority = 5;", 'JobType = "Reconstruction";', 'Tags = {"gpu"};')


def fill(cluster: Cluster, database: Database) -> dict[str, str]:
    """Three fifths have ended during the week, and the rest are in campaigns that wait or are held."""
    session = cluster.client.session
    tokens = {owner: session.call("createToken", owner=owner, group=group) for owner, group in OWNERS.items()}
    session.call("submit", jdl=TRUE, hold=True)
    session.call("submit", jdl=f"{TRUE} Parameters = {CAMPAIGN};", hold=True)
    for site in SITES:
        session.call(
            "pollDemand",
            site=site,
            ces=[{"name": "batch", "type": "slurm", "memory_mb": 4000, "trusted_owners": ["*"]}],
        )
    wait_for(lambda: database.read(lambda tx: counter(tx, "history")) > 2 * CAMPAIGN)
    cluster.stop_server()
    PastWeek(database).write(JOBS - WAITING, WAITING)
    cluster.start_server()
    for number, owner in zip(range(CAMPAIGNS), itertools.cycle(OWNERS)):
        wishes = f'Parameters = {WAITING // CAMPAIGNS}; JobName = "reco-{number}-%n"; {WISHES[number % 5]}'
        with Connection(Endpoint(cluster.endpoint.url, tokens[owner])) as user:
            user.call("submit", {"jdl": TRUE + wishes, "hold": number % 31 == 30})
    wait_for(lambda: not session.call("listJobs", status="Ready", limit=1))
    return tokens


def wait_for(condition) -> None:
    while not condition():
        time.sleep(0.5)


def is_summed_up(tx: Transaction) -> bool:
    """As on a server that has been up all week."""
    counted = tx.row(sa.select(job_samples).where(job_samples.c.step == 0))
    return (
        counted
        and tx.row(sa.select(sum_editions))
        and counter(tx, "history") - counter(tx, "marked") < FEW_CHANGES
    )


def at_work(cluster: Cluster, count: int, matched: set[int]) -> list[Pilot]:
    sites = itertools.islice(
        itertools.cycle([site for site in SITES for _ in range(SITES[site] // 5)]), count
    )
    made = [cluster.client.session.call("createPilot", site=site, ce="batch") for site in sites]
    pilots = [Pilot(cluster, pilot["token"], f"node{pilot['id']}", matched) for pilot in made]
    flat_out(pilots, 1)
    return pilots


def addresses(cluster: Cluster, is_operator: bool) -> dict[str, list[str]]:
    def newest(**filters: object) -> int:
        return cluster.client.session.call("listJobs", owner="ana", limit=1, **filters)[0]["JobID"]

    ended, waiting = newest(group="production-0"), newest(name="reco-0-")
    jobs = (
        ended,
        ended + 1,
        waiting,
        newest(status="Waiting"),
        newest(jobType="Analysis"),
        newest(status="Queued"),
    )
    searches = [
        *(
            "",
            "status=Failed",
            "status=Waiting",
            "status=Killed",
            "status=Held,Queued",
            "site=pic",
            "site=none",
        ),
        *("site=cern/none", "status=Waiting&site=cern", "status=Failed&site=pic&owner=ana", "type=none"),
        *("group=none", "group=production-0&owner=ana", "group=production-0&status=Failed", "archived=1"),
        *(
            "name=none",
            "name=fit-997",
            "name=-7&status=Outputready",
            "name=sim&type=Analysis",
            "until=2020-01-01",
        ),
        *(
            "since=1d&status=Failed",
            "before=5000",
            "status=Outputready&before=5000",
            f"cause={quote(min(CAUSES))}",
        ),
        *(
            f"cause={quote(list(CAUSES)[-1])}&site=pic",
            f"parent={ended}&status=Failed",
            f"parent={waiting}&site=x",
        ),
    ]
    reports = ["", "since=24h", "since=1y&by=owner", "by=cause&measure=failures", "by=parent", "step=hour"]
    found = {
        "overview": ["/", "/?period=hour", "/?period=week"],
        "job monitor": [f"/jobs?{search}" for search in searches],
        "a job or a parent": [f"/jobs/{job}" for job in jobs],
        "sites, queues, submit": ["/sites", "/queues", "/submit"],
        "accounting": [*(f"/accounting?{report}" for report in reports), "/accounting.csv"],
    }
    pilots = [
        "/pilots",
        "/pilots?state=ended&site=pic",
        "/pilots?state=silent",
        "/pilots?before=99",
        "/pilots/1",
    ]
    return found | ({"pilots": pilots} if is_operator else {})


def fetch(visitor: Visitor, path: str, **headers: str) -> float:
    """Seconds until the last byte."""
    cookie = "; ".join(f"{name}={value}" for name, value in visitor.cookies.items())
    with contextlib.closing(visitor.connect()) as connection:
        began = time.perf_counter()
        connection.request("GET", visitor.base + path, headers={"Cookie": cookie, **headers})
        response = connection.getresponse()
        response.read()
        if response.status != 200:
            raise SystemExit(f"{path} answered with {response.status}")
        return time.perf_counter() - began


def signed_in(cluster: Cluster, token: str) -> Visitor:
    visitor = Visitor(cluster.endpoint.port)
    visitor.sign_in(token)
    return visitor


def time_pages(cluster: Cluster, who: str, token: str) -> None:
    """The first request for each comes after a restart, so it finds none of the server's caches filled."""
    show(f"  pages for {who}, cold and warm", "")
    visitor, pages = signed_in(cluster, token), addresses(cluster, who == "an operator")
    cluster.stop_server()
    cluster.start_server()
    for name, paths in pages.items():
        cold = {path: fetch(visitor, path) for path in paths}
        warm = {path: median(fetch(visitor, path) for _ in range(3)) for path in paths}
        worst = [max(times.values()) for times in (cold, warm)]
        figure = ", ".join(f"{1000 * taken:.0f}" for taken in worst) + " ms"
        show(
            f"    {name}: worst of {len(paths)}",
            figure,
            "300 ms",
            max(worst) < TARGET_SECONDS,
        )
        for path in (path for path in paths if max(cold[path], warm[path]) >= TARGET_SECONDS):
            show(f"      {path[:54]}", f"{1000 * cold[path]:.0f}, {1000 * warm[path]:.0f} ms")


@contextlib.contextmanager
def pages_open(visitors: Iterator[Visitor], refresh_seconds: float, taken: list[float]) -> Iterator[None]:
    """Each asks again as the page's script does. They are spread evenly over that time."""

    def refresh() -> None:
        for due in itertools.count(time.monotonic(), refresh_seconds / OPEN_PAGES):
            if closed.wait(due - time.monotonic()):
                return
            taken.append(fetch(next(visitors), "/", **{"X-Refresh": "1"}))

    closed, thread = threading.Event(), threading.Thread(target=refresh)
    thread.start()
    yield
    closed.set()
    thread.join()


def time_matching(cluster: Cluster, tokens: list[str]) -> None:
    visitors = [signed_in(cluster, token) for token in itertools.islice(itertools.cycle(tokens), OPEN_PAGES)]
    pilots, taken, turns = at_work(cluster, 100, set()), [], itertools.cycle(visitors)
    rates: dict[bool, list[float]] = {False: [], True: []}
    costs: dict[bool, list[float]] = {False: [], True: []}
    regions = (attributes for visitor in visitors for _, attributes in visitor.get("/").tags)
    refresh_seconds = min(float(region["data-live"]) for region in regions if "data-live" in region)
    # No round may find the queues empty.
    round_seconds = min(ROUND_SECONDS, WAITING / 100_000)
    for is_open in [False, True, True, False] * (ROUNDS // 2):
        with pages_open(turns, refresh_seconds, taken) if is_open else contextlib.nullcontext():
            used, began = cpu_seconds(cluster.server.pid), time.perf_counter()
            rates[is_open].append(rate := flat_out(pilots, round_seconds))
            costs[is_open].append(
                (cpu_seconds(cluster.server.pid) - used) / (rate * (time.perf_counter() - began))
            )
    alone, watched = (median(rates[is_open]) for is_open in (False, True))
    show(
        f"  matches a second, without and with {OPEN_PAGES} open overview pages",
        f"{alone:,.0f}, {watched:,.0f}",
    )
    show("    slower by", f"{1 - watched / alone:.1%}", "10%", watched > 0.9 * alone)
    show(
        "    the server's CPU for each",
        ", ".join(f"{1000 * median(each):.3f}" for each in costs.values()) + " ms",
    )
    show(f"    median of the {len(taken)} refreshes meanwhile", f"{1000 * median(taken):.0f} ms")


def measure(name: str, url: str | None) -> None:
    with serving(url, "lease_seconds=3600") as cluster:
        database, tokens = Database(url or f"sqlite:///{cluster.state}/jobs.db"), {}
        show(
            f"{name}: {JOBS:,} jobs made", f"{seconds(lambda: tokens.update(fill(cluster, database))):.0f} s"
        )
        at_work(cluster, PILOTS, set())
        wait_for(lambda: database.read(is_summed_up))
        database.close()
        time_pages(cluster, "an operator", cluster.endpoint.token)
        time_pages(cluster, "a user", tokens["ana"])
        time_matching(cluster, [cluster.endpoint.token, *tokens.values()])


def run() -> None:
    if "sqlite" in DATABASES:
        measure("SQLite", None)
    if "mariadb" in DATABASES and not lacks_mariadb():
        server = RoomyMariaDB()
        try:
            measure("MariaDB", server.new_database())
        finally:
            server.remove()
