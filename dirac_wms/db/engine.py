"""Opens SQLite or MySQL with the settings that the promises rest on."""

import logging
import re
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput
from dirac_wms.db.provenance import prefix

log = logging.getLogger(__name__)

# WAL needs memory that all users of the file share, which these can't give.
_NETWORK_FILE_SYSTEMS = re.compile(r"nfs|lustre|gpfs|afs|ceph|cifs|smb|beegfs|panfs|wekafs|9p|fuse")
_EXAMPLES = "use sqlite:///FILE or mysql+pymysql://USER:PASSWORD@HOST/DATABASE"


def file_url(path: Path) -> str:
    return f"sqlite:///{str(path).replace('%', '%25').replace('?', '%3F')}"


def parse_url(text: str) -> sa.URL:
    """The result can be put in a message: as text, it hides its password."""
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise BadInput(f"the database URL can't be read: {_EXAMPLES}") from None
    if url.get_backend_name() not in ("sqlite", "mysql", "mariadb"):
        raise BadInput(f"the database kind {url.get_backend_name()!r} is not supported: {_EXAMPLES}")
    if url.database in (None, "", ":memory:"):
        raise BadInput(f"the database URL names no database: {_EXAMPLES}")
    if url.get_backend_name() == "sqlite":
        return url.set(drivername="sqlite")
    if url.query.get(prefix.OPTION, prefix.PREFIX) != prefix.PREFIX:
        raise BadInput(f"the database URL's {prefix.OPTION} can only be {prefix.PREFIX}")
    if "@" in f"{url.host}{url.database}{url.query.keys()}":
        raise BadInput("the database URL has a second `@`: in a password, write it as %40")
    for name in ("password", "passwd"):
        if name in url.query:
            url = url.set(password=url.normalized_query[name][-1]).difference_update_query([name])
    return url.set(drivername="mysql+pymysql").update_query_dict({"charset": "utf8mb4"})


def url_beside(job_db_url: str) -> str:
    """Where the Provenance DB lies if no setting says so. It needs no more rights than the Job DB."""
    url = parse_url(job_db_url)
    if url.get_backend_name() != "sqlite":
        return url.update_query_dict({prefix.OPTION: prefix.PREFIX}).render_as_string(hide_password=False)
    file = Path(url.database or "")
    return file_url(
        file.with_name("provenance.db" if file.name == "jobs.db" else f"{file.stem}-provenance.db")
    )


def sqlite_file(url: str) -> Path | None:
    parsed = parse_url(url)
    return Path(parsed.database or "") if parsed.get_backend_name() == "sqlite" else None


def on_network_file_system(path: Path, mounts: Path = Path("/proc/self/mounts")) -> bool:
    try:
        lines = mounts.read_text(errors="replace").splitlines()
    except OSError:
        return False
    path, depth, kind = path.resolve(), -1, ""
    for line in lines:
        _, escaped, file_system, *_ = line.split(" ")
        point = Path(re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), escaped))
        if path.is_relative_to(point) and len(point.parts) >= depth:
            depth, kind = len(point.parts), file_system
    return _NETWORK_FILE_SYSTEMS.match(kind) is not None


def sqlite_engine(url: sa.URL, connections: int, wal: bool) -> sa.Engine:
    engine = sa.create_engine(
        url,
        pool_size=connections,
        max_overflow=-1,
        hide_parameters=True,
        connect_args={"timeout": 30, "check_same_thread": False},
    )
    if not wal:
        log.warning(
            "%s is on a network file system, so SQLite uses its slower rollback journal", url.database
        )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _record: object) -> None:
        connection.isolation_level = None  # transactions are begun explicitly
        connection.execute("PRAGMA journal_mode = WAL" if wal else "PRAGMA journal_mode = TRUNCATE")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA journal_size_limit = 67108864")

    return engine


def mysql_engine(url: sa.URL, connections: int, silence_seconds: int) -> sa.Engine:
    """The database ends a connection that says nothing for `silence_seconds`, and so frees its locks."""
    engine = sa.create_engine(
        url.difference_update_query([prefix.OPTION]),
        isolation_level="READ COMMITTED",
        pool_size=connections,
        max_overflow=-1,
        pool_recycle=silence_seconds * 0.8,
        pool_reset_on_return=None,  # closing a connection has rolled back whatever it had begun
        hide_parameters=True,
        connect_args={
            "connect_timeout": 5,
            "read_timeout": 600,
            # In a zone with summer time, one hour of NOW() a year is ambiguous.
            "init_command": "SET time_zone = '+00:00', sql_mode = 'STRICT_ALL_TABLES',"
            f" group_concat_max_len = 1048576, wait_timeout = {silence_seconds:d},"
            # What a site has set for people at a prompt would refuse statements, or cut their results short.
            " sql_safe_updates = 0, sql_big_selects = 1, sql_select_limit = 18446744073709551615",
        },
    )
    if prefix.OPTION in url.query:
        prefix.use_prefix(engine)
    return engine
