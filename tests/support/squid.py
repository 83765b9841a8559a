"""A real Squid on a free loopback port, which passes requests on only to loopback."""

import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.cluster import until
from tests.support.needs import free_port, program

_SETTINGS = """\
http_port 127.0.0.1:{port}
visible_hostname localhost
acl loopback_origin dstdomain -n localhost 127.0.0.1
http_access allow localhost loopback_origin
http_access deny all
dns_nameservers 127.0.0.1
udp_incoming_address 127.0.0.1
pinger_enable off
netdb_filename none
cache_mem 32 MB
maximum_object_size_in_memory 8 MB
access_log stdio:{folder}/access.log
cache_log {folder}/cache.log
pid_filename none
shutdown_lifetime 0 seconds
"""


class Squid:
    """It has no refresh_pattern, so it keeps only what the server's own headers let it."""

    def __init__(self):
        squid, self._port = program("squid", "run scripts/install-squid"), free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        # Under root it changes to an account of its own, which must be able to write here.
        self._folder = Path(tempfile.mkdtemp(prefix="squid-", dir="/tmp"))
        self._folder.chmod(0o777)
        settings = self._folder / "squid.conf"
        settings.write_text(_SETTINGS.format(port=self._port, folder=self._folder))
        self._process = subprocess.Popen([squid, "-N", "-n", f"test{self._port}", "-f", settings])

    def __enter__(self):
        until(self._listens, "Squid to listen")
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def results(self, sha256):
        """Such as TCP_MISS/200, for each request for that file so far."""
        lines = (self._folder / "access.log").read_text().splitlines()
        return [line.split()[3] for line in lines if sha256 in line]

    def _listens(self):
        assert self._process.poll() is None, "Squid has exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0
