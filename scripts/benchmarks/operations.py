"""Scraping /metrics and backing up, with a million jobs in the Job DB."""

import contextlib
import time
import urllib.request

import sqlalchemy as sa

from dirac_wms.db.database import Database
from dirac_wms.db.engine import file_url
from dirac_wms.db.tables import jobs
from scripts.benchmarks.harness import TRUE, databases, seconds, serving, show

DOUBLINGS = 20


def fill(url: str) -> None:
    """Copies of one held job, since only the table's size matters here."""
    with contextlib.closing(Database(url)) as database:
        for doubling in range(DOUBLINGS):
            copies = sa.select(*(c + 2**doubling if c.name == "id" else c for c in jobs.c))
            database.write(lambda tx: tx.execute(jobs.insert().from_select(jobs.c.keys(), copies)))  # noqa: B023


def measure(name: str, url: str | None) -> None:
    with serving(url) as cluster:
        cluster.await_state(cluster.submit(TRUE, "--hold"), "Held")
        fill(url or file_url(cluster.state / "jobs.db"))

        def scrape() -> None:
            with urllib.request.urlopen(f"{cluster.endpoint.url}/metrics") as reply:
                reply.read()

        label = f"{name}, {2**DOUBLINGS:,} jobs"
        show(f"{label}: a scrape that counts them", f"{seconds(scrape) * 1000:.0f} ms")
        show(f"{label}: the next scrape", f"{seconds(scrape) * 1000:.0f} ms")
        started = time.perf_counter()
        backup = cluster.spawn(
            "db", "backup", "backups", "--state", cluster.state, *(["--db", url] if url else [])
        )
        if backup.wait():
            raise SystemExit(cluster.logs())
        show(f"{label}: db backup", f"{time.perf_counter() - started:.1f} s")


def run() -> None:
    for name, new_database in databases():
        measure(name, new_database())
