"""Several real `serve` processes on one MySQL database.

farm = Farm(folder, mariadb)
a, b = farm.start("a"), farm.start("b", "services=[splitter]")
farm.use(a.url, b.url)  # from here on, as a Cluster
"""

import signal
from concurrent.futures import ThreadPoolExecutor

from dirac_wms.client import Client
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.transport import Connection
from tests.support.cluster import PATIENCE_SECONDS, Cluster, until

# A call is held for less time than the servers' own polling takes, so only the other's news can end it.
HOLD_SECONDS = 50


class Server:
    def __init__(self, process, state):
        self.process, self.state = process, state

    def await_start(self, farm):
        until(lambda: (self.state / "url").exists() or self.process.poll() is not None, "a server to listen")
        assert self.process.poll() is None, farm.logs()
        self.endpoint = Endpoint.from_login_string((self.state / "operator.login").read_text())
        self.url = self.endpoint.url
        return self

    def client(self, token=None):
        return Client(self.url, token or self.endpoint.token, self.endpoint.fingerprint)

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        return self.process.wait(PATIENCE_SECONDS)


class Farm(Cluster):
    def __init__(self, folder, database_server, *settings):
        super().__init__(folder, database_server.new_database())
        self.servers = {}
        self.common = [
            f"shared_folder={self.folder}/shared",
            f"provenance_url={database_server.new_database()}",
            "retry_backoff_seconds=0",
            *settings,
        ]

    def words(self, name, *settings):
        """A server that has run before comes back on its port."""
        port = self.servers[name].endpoint.port if name in self.servers else self.new_port()
        options = [word for item in (*self.common, *settings) for word in ("--set", item)]
        where = ["--state", self.folder / name, "--listen", f"127.0.0.1:{port}"]
        return ["serve", *where, "--db", self.database_url, *options]

    def launch(self, name, *settings):
        (self.folder / name / "url").unlink(missing_ok=True)
        self.servers[name] = Server(self.spawn(*self.words(name, *settings)), self.folder / name)
        return self.servers[name]

    def start(self, name, *settings):
        return self.launch(name, *settings).await_start(self)

    def start_together(self, *names):
        return [server.await_start(self) for server in [self.launch(name) for name in names]]

    def use(self, *urls, fingerprint=None):
        """Points commands, agents and `client` at these."""
        own = next(iter(self.servers.values())).endpoint
        self.endpoint = Endpoint(",".join(urls), own.token, fingerprint or own.fingerprint)
        if self.client:
            self.client.close()
        self.client = Client.from_login(self.endpoint.login_string())
        self.env |= {
            "DIRAC_WMS_URL": self.endpoint.url,
            "DIRAC_WMS_TOKEN": self.endpoint.token,
            "DIRAC_WMS_FINGERPRINT": self.endpoint.fingerprint,
        }


class Pilot:
    """Holds a call on one server while the test acts on another."""

    def __init__(self, client, site):
        shape = {"name": "ce", "cores": 1, "memory_mb": 1000, "trusted_owners": ["*"]}
        client.session.call("pollDemand", site=site, ces=[shape])
        made, own = client.session.call("createPilot", site=site, ce="ce"), client.session.connection.endpoint
        self.connection = Connection(Endpoint(own.url, made["token"], own.fingerprint), 2 * HOLD_SECONDS)
        self.client, self.id, self.sequence, self.holding = client, made["id"], 0, []
        self.room = {"cores": 1, "memory_mb": 1000, "disk_mb": 1000, "gpus": 0}

    def sync(self, **more):
        self.sequence += 1
        node = {"host": f"call-{self.sequence}", "total": self.room, "attributes": {}}
        fixed = {"protocol": 1, "sequence": self.sequence, "holding": self.holding, "reports": []}
        return self.connection.call("sync", {**fixed, "node": node, **more})

    def hears_of(self, action, watcher, **more):
        def is_held():
            (record,) = watcher.session.call("listPilots", ids=[self.id])
            return f"call-{expected}" in record.values()

        expected = self.sequence + 1
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(self.sync, wait_seconds=HOLD_SECONDS, **more)
            until(lambda: is_held() or reply.done(), "the call to be held")
            assert not reply.done(), reply.result()
            action()
            return reply.result()
