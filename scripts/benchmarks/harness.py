"""What the benchmarks share."""

import contextlib
import io
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tests.support.cluster import Cluster
from tests.support.mariadb import MariaDB

TRUE = 'Executable = "/bin/true";'


def show(what: str, figure: str, target: str = "", met: bool = True) -> None:
    verdict = f"{'meets' if met else 'MISSES'} {target}" if target else ""
    print(f"  {what:<62}{figure:<30}{verdict}".rstrip(), flush=True)


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def memory_mb(pid: int, field: str = "VmRSS") -> float:
    """`VmHWM` is the peak."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()


def cpu_seconds(pid: int) -> float:
    return sum(map(int, stat(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def lacks_mariadb() -> bool:
    if lacks := not shutil.which("mariadbd", path="/usr/sbin:/usr/bin:/usr/local/bin"):
        show("MariaDB", "not installed")
    return lacks


def databases() -> Iterator[tuple[str, Callable[[], str | None]]]:
    """Each database that is installed, with a function that gives the URL of an empty one."""
    yield "SQLite", lambda: None
    if lacks_mariadb():
        return
    server = MariaDB()
    try:
        yield "MariaDB", server.new_database
    finally:
        server.remove()


@contextlib.contextmanager
def serving(database_url: str | None = None, *settings: str) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="wms-benchmark-") as folder:
        cluster = Cluster(folder, database_url)
        try:
            cluster.start_server(*settings)
            yield cluster
        finally:
            with contextlib.redirect_stdout(io.StringIO()):
                cluster.close()


def run_to_the_end(cluster: Cluster, jdl: str) -> dict:
    job = cluster.client.submit(cluster.write("job.jdl", jdl))["JobID"]
    (record,) = cluster.client.wait(job)
    if record["Status"] != "Outputready":
        raise SystemExit(f"a benchmark's job ended as {record}")
    return record
