"""A real MariaDB on loopback, with its data in a temporary folder. It needs no root."""

import os
import shutil
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import pymysql
import sqlalchemy as sa

from tests.support.needs import free_port, program

HOW = "apt-get install mariadb-server"

_ports = set()


@sa.event.listens_for(sa.Engine, "do_connect")
def _skip_tls(dialect, _record, _values, options):
    """This MariaDB has none, and PyMySQL would read the system's CAs for each of thousands of connections."""
    if dialect.name == "mysql" and options.get("port") in _ports:
        options["ssl_disabled"] = True


def memory_folder():
    """Making each test's tables takes half the time there. None unless it has room for all of them."""
    usable = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 10 * 2**30
    return "/dev/shm" if usable else None


class MariaDB:
    def __init__(self, parent=None, options=()):
        installer, server = self.programs()
        self._server = [*server, *options]
        self._folder = Path(tempfile.mkdtemp(prefix="wms-db-", dir=parent))
        self.socket = f"{self._folder}/socket"
        # A server that starts deletes the temporary tables in its `tmpdir`, other servers' too.
        self._options = ["--no-defaults", f"--datadir={self._folder}/data", f"--tmpdir={self._folder}"]
        if os.geteuid() == 0:
            self._options.append("--user=root")
        subprocess.run([installer[0], *self._options, *installer[1:]], check=True, capture_output=True)
        self.port = free_port()
        if Path(server[0]).name == "mariadbd":
            _ports.add(self.port)
        self.start()
        self._run("CREATE USER wms@'127.0.0.1' IDENTIFIED BY 'wms'", "GRANT ALL ON *.* TO wms@'127.0.0.1'")

    def programs(self):
        """The installer and the server, each with its own options."""
        plain = ["--skip-test-db", "--auth-root-authentication-method=normal"]
        return [program("mariadb-install-db", HOW), *plain], [program("mariadbd", HOW)]

    def start(self):
        log = self._folder / "log"
        listen = ["--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self.socket}"]
        words = [self._server[0], *self._options, *self._server[1:], *listen, "--skip-name-resolve"]
        with log.open("ab") as sink:
            self._process = subprocess.Popen(words, stdout=sink, stderr=sink)
        deadline = time.monotonic() + 60
        while True:
            try:
                return self._run("SELECT 1")
            except pymysql.OperationalError:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"MariaDB did not start:\n{log.read_text()}") from None
                time.sleep(0.05)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def remove(self):
        self.kill()
        shutil.rmtree(self._folder)

    def new_database(self):
        """The URL of an empty database. Its default is latin1, as on many real servers."""
        name = f"wms_{uuid.uuid4().hex}"
        self._run(f"CREATE DATABASE {name} CHARACTER SET latin1")
        return f"mysql+pymysql://wms:wms@127.0.0.1:{self.port}/{name}"

    def _run(self, *statements):
        with pymysql.connect(unix_socket=self.socket, user="root", ssl_disabled=True) as connection:
            for statement in statements:
                connection.cursor().execute(statement)
