"""How fast a selective query answers over a million files."""

import os
from statistics import median

import sqlalchemy as sa

from dirac_wms.db.database import Database, Transaction, chunks
from dirac_wms.db.engine import file_url
from dirac_wms.db.tables import catalogue, replicas
from dirac_wms.db.tables.data_tables import file_metadata
from dirac_wms.services.data.metadata.rows import columns_of
from scripts.benchmarks.harness import TRUE, databases, seconds, serving, show
from tests.support.cluster import until

FILES, ROUNDS, TARGET_SECONDS = int(os.environ.get("METADATA_FILES", "1000000")), 5, 1.0
LAST_RUN = FILES // 100 - 1
# Each with the same test in Python. Most of the matches are among the last names.
QUERIES = {
    "one run": (f"Run == {LAST_RUN}", lambda m: m["Run"] == LAST_RUN),
    "the last runs, if good": (
        f'Run >= {LAST_RUN - 9} && Quality == "OK"',
        lambda m: m["Run"] >= LAST_RUN - 9 and m["Quality"] == "OK",
    ),
    "a range of runs in the middle": (
        f"Run >= {LAST_RUN // 2} && Run < {LAST_RUN // 2 + 5}",
        lambda m: 0 <= m["Run"] - LAST_RUN // 2 < 5,
    ),
    "runs in a list, or one": (
        f"member(Run, {{3, 500, 700}}) || Run == {LAST_RUN}",
        lambda m: m["Run"] in (3, 500, 700, LAST_RUN),
    ),
    "two keys of 1% and 10%": (
        'Stream == "s7" && Quality == "BAD"',
        lambda m: m["Stream"] == "s7" and m["Quality"] == "BAD",
    ),
}


def metadata_of(number: int) -> dict:
    return {"Run": number // 100, "Quality": "OK" if number % 10 else "BAD", "Stream": f"s{number % 101}"}


def name_of(number: int) -> str:
    return f"/users/raw/{number // 1000:04}/{number:07}.root"


def fill(tx: Transaction, numbers: range) -> None:
    """Straight into the tables, since a million uploads would take hours."""
    fixed = {"owner": "ana", "owner_group": "users", "size": 1, "sha256": "0" * 64, "job_id": 0, "attempt": 0}
    tx.insert(catalogue, [{"id": n + 1, "name": name_of(n)} for n in numbers], created_at=tx.now, **fixed)
    place = {"element": "server", "path": "nowhere", "managed": False, "state": "good"}
    tx.insert(replicas, [{"file_id": n + 1} for n in numbers], **place)
    rows = [{"file_id": n + 1, **columns_of(*pair)} for n in numbers for pair in metadata_of(n).items()]
    tx.insert(file_metadata, rows)


def run() -> None:
    for name, new_database in databases():
        url = new_database()
        with serving(url) as cluster:
            database = Database(url or file_url(cluster.state / "jobs.db"))
            for some in chunks(range(FILES), 50_000):
                database.write(lambda tx: fill(tx, some))  # noqa: B023
            if url:
                database.write(lambda tx: tx.rows(sa.text("ANALYZE TABLE catalogue, file_metadata")))
            database.close()
            measure(name, cluster)


def measure(name: str, cluster) -> None:
    token = cluster.client.session.call("createToken", owner="ana")
    cluster.client.session.use_token(token)

    def timed(what: str, action, target: str = "1 s") -> None:
        times = [seconds(action) for _ in range(ROUNDS)]
        figure = f"{median(times) * 1000:.0f} ms, at most {max(times) * 1000:.0f}"
        show(f"{name}, {what}", figure, target, median(times) < TARGET_SECONDS)

    for what, (where, holds) in QUERIES.items():

        def ask(where: str = where) -> list[str]:
            return [file["Name"] for file in cluster.client.list_data("/users/raw", where=where)]

        expected = [name_of(n) for n in range(FILES) if holds(metadata_of(n))]
        if ask() != expected:
            raise SystemExit(f"the query {where} gave the wrong files")
        timed(f"{what}: {len(expected):,} files", ask)
    query = QUERIES["the last runs, if good"][0]
    jdl = cluster.write("job.jdl", f'{TRUE} InputData = "/users/raw/"; InputDataQuery = {query};')
    # That takes three searches: one at the submission, and two that must agree.
    timed("from submit to Waiting", lambda: _until_waiting(cluster, cluster.client.submit(jdl)["JobID"]), "")
    show("the load average", f"{os.getloadavg()[0]:.1f}")


def _until_waiting(cluster, job: int) -> None:
    until(lambda: cluster.client.status(job)[0]["Status"] == "Waiting", "the query to be answered")
