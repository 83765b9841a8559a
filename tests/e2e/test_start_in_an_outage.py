"""A server that has run before waits for what passes by itself, and only for that."""

import contextlib
import errno
import itertools
import os
import socket
import sqlite3

import pytest
import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, Unavailable
from dirac_wms.server import main, outages
from tests.support.cluster import Cluster, until
from tests.support.needs import free_port


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Goes through a whole start in this process, short of serving. It returns how often it waited."""

    def start(url=None, *settings, listen="127.0.0.1:0", meanwhile=lambda: None):
        pauses = []

        def sleep(seconds):
            pauses.append(seconds)
            assert len(pauses) < 50, "it waits for ever"
            meanwhile()

        clock = type("Clock", (), {"sleep": sleep, "monotonic": lambda: sum(pauses)})
        monkeypatch.setattr(outages, "time", clock)
        main.serve(tmp_path / "state", listen, url, None, settings, waits_out_outages=True)
        return len(pauses)

    monkeypatch.setattr(main, "_run", lambda *_: None)
    monkeypatch.setattr(main, "_tune_process", lambda: None)
    return start


@contextlib.contextmanager
def listening_to(event, listener):
    sa.event.listen(sa.Engine, event, listener)
    try:
        yield
    finally:
        sa.event.remove(sa.Engine, event, listener)


@pytest.mark.server
def test_the_database_may_vanish_at_any_statement_of_a_start(start, mariadb):
    url, archive = mariadb.new_database(), f"provenance_url={mariadb.new_database()}"
    start(url, archive)
    waits = 0
    for first in itertools.count():
        numbers, left = itertools.count(), [3]

        def cut(connection, *_):
            if next(numbers) >= first and left[0]:  # noqa: B023
                left[0] -= 1  # noqa: B023
                connection.connection.dbapi_connection._sock.shutdown(socket.SHUT_RDWR)

        with listening_to("before_cursor_execute", cut):
            waits += start(url, archive)
        if left == [3]:
            break
    assert waits > 5


@pytest.mark.server
def test_a_first_start_and_a_wrong_account_or_database_are_refused_at_once(start, mariadb):
    url = mariadb.new_database()
    with pytest.raises(Unavailable, match="Can't connect"):
        start(f"mysql://wms@127.0.0.1:{free_port()}/jobs", meanwhile=pytest.fail)
    start(url)
    for wrong, cause in ((url.replace(":wms@", ":other@"), "Access denied"), (f"{url}x", "Unknown database")):
        with pytest.raises(Unavailable, match=cause):
            start(wrong, meanwhile=pytest.fail)


def test_a_full_disk_is_waited_out(start, tmp_path, monkeypatch):
    def no_room(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    start()
    (tmp_path / "state/credential.key").unlink()
    with monkeypatch.context() as full:
        full.setattr(os, "fsync", no_room)
        assert start(meanwhile=full.undo) == 1


def test_sqlite_is_waited_for_while_it_is_full_but_not_if_its_folder_is_missing(start, tmp_path):
    def fill(connection, *_):
        if not freed:
            driver = connection.connection.dbapi_connection
            driver.execute("PRAGMA max_page_count = 1")
            with pytest.raises(sqlite3.OperationalError, match="full") as error:
                driver.execute("CREATE TABLE ballast AS SELECT zeroblob(1000000)")
            raise sa.exc.OperationalError("", (), error.value)

    start()
    freed = []
    with listening_to("before_cursor_execute", fill):
        assert start(meanwhile=lambda: freed.append(True)) == 1
    with pytest.raises(Unavailable, match="unable to open"):
        start(f"sqlite:///{tmp_path}/absent/jobs.db", meanwhile=pytest.fail)


def test_a_port_that_is_taken_is_waited_for_a_while(start):
    start()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(BadInput, match="in use"):
            start(listen=address)
        assert start(listen=address, meanwhile=taken.close) == 1


@pytest.mark.e2e
@pytest.mark.server
def test_a_server_that_starts_while_mariadb_is_down_serves_once_it_is_back(mariadb, tmp_path):
    with Cluster(tmp_path, mariadb.new_database()) as cluster:
        cluster.start_server()
        cluster.stop_server()
        mariadb.kill()
        try:
            where = ["--state", cluster.state, "--listen", f"127.0.0.1:{cluster.endpoint.port}"]
            server = cluster.spawn("serve", *where, "--db", cluster.database_url)
            until(lambda: "Waiting to start" in cluster.logs() or server.poll() is not None, "the warning")
        finally:
            mariadb.start()
        until(lambda: (cluster.state / "url").exists() or server.poll() is not None, "the server")
        assert server.poll() is None and cluster.client.whoami()
        assert "Traceback" not in cluster.logs()
