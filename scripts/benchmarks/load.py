"""Many clients in one thread, which leaves most of the machine to the server that they call."""

import itertools
import random
import selectors
import socket
import ssl
import time
import uuid
from collections import deque
from collections.abc import Sequence

import msgspec

from dirac_wms.wire.dialer import Dialer
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.messages import PROTOCOL, SYNC_PATH
from tests.support.cluster import Cluster

PATIENCE_SECONDS = 60


def proved_socket(endpoint: Endpoint) -> socket.socket:
    """With TLS, as a pilot's is."""
    opened: list[socket.socket] = []
    Dialer(endpoint, endpoint, opened.append).open(PATIENCE_SECONDS)
    return opened[-1]


class Caller:
    """A connection with one request at a time. Subclasses say what to `ask`, and `hear` the answer."""

    def __init__(self, cluster: Cluster, path: str, token: str) -> None:
        self.socket = proved_socket(cluster.endpoint)
        # What makes it readable may be a message of TLS's own.
        self.socket.setblocking(False)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
        self._head = f"{head}Content-Length: %d\r\n\r\n".encode()
        self._received = b""

    def ask(self) -> dict:
        raise NotImplementedError

    def hear(self, reply: dict) -> None:
        raise NotImplementedError

    def send(self) -> None:
        body = msgspec.json.encode(self.ask())
        self.socket.sendall(self._head % len(body) + body)

    def receive(self) -> bool:
        """Whether the reply is complete. Anything but success ends the benchmark."""
        try:
            more = self.socket.recv(65536)
        except ssl.SSLWantReadError:
            return False
        if not more:
            raise SystemExit("the server closed a connection")
        self._received += more
        head, is_whole, body = self._received.partition(b"\r\n\r\n")
        if not is_whole or len(body) < int(head.partition(b"Content-Length: ")[2].partition(b"\r")[0]):
            return False
        if not head.startswith(b"HTTP/1.1 200"):
            raise SystemExit(f"the server refused a request: {self._received[:500]!r}")
        self._received = b""
        self.hear(msgspec.json.decode(body))
        return True


class Pilot(Caller):
    """Has one core. Each call reports that its last job has succeeded, and must bring the next."""

    ROOM = {"cores": 1, "memory_mb": 4000, "disk_mb": 10_000, "gpus": 0}  # noqa: RUF012
    END = {"event": "ended", "outcome": "succeeded", "exit_code": 0, "wall_seconds": 60}  # noqa: RUF012

    def __init__(self, cluster: Cluster, token: str, host: str, matched: set[int]) -> None:
        super().__init__(cluster, SYNC_PATH, token)
        self._node = {"host": host, "total": self.ROOM, "attributes": {}}
        self._matched = matched
        self._numbers = itertools.count(1)
        self._job = None
        self.has_rivals = False  # another server may take a queue's last jobs first, so it asks again

    def ask(self) -> dict:
        call = {"protocol": PROTOCOL, "sequence": next(self._numbers), "free": self.ROOM}
        if not (job := self._job):
            return call | {"node": self._node, "holding": [], "reports": []}
        report = {"job": job["job"], "attempt": job["attempt"], "key": job["key"], **self.END}
        return call | {"holding": [(job["job"], job["attempt"])], "reports": [report]}

    def hear(self, reply: dict) -> None:
        if self.has_rivals and not reply["jobs"]:
            self._job = None
            return
        if len(reply["jobs"]) != 1 or reply["jobs"][0]["job"] in self._matched:
            raise SystemExit(f"a pilot should have got one job that no other had, and got {reply}")
        (self._job,) = reply["jobs"]
        self._matched.add(self._job["job"])


class Submitter(Caller):
    """Each of its jobs has a text and a request id of its own, as from the command line."""

    def __init__(self, cluster: Cluster, token: str, accepted: set[int]) -> None:
        super().__init__(cluster, "/api/v1/submit", token)
        self._accepted = accepted

    def ask(self) -> dict:
        name = uuid.uuid4().hex
        return {"jdl": f'Executable = "/bin/echo"; Arguments = "{name}";', "requestId": name}

    def hear(self, reply: dict) -> None:
        self._accepted.add(reply["job"]["JobID"])


def flat_out(callers: Sequence[Caller], seconds: float) -> float:
    """Replies a second, where each caller asks again as soon as it has its answer."""
    with _listening(callers) as selector:
        started, answered, open_calls = time.perf_counter(), 0, len(callers)
        for caller in callers:
            caller.send()
        while open_calls:
            for caller in _answered(selector, None):
                answered += 1
                if time.perf_counter() - started < seconds:
                    caller.send()
                else:
                    open_calls -= 1
        return answered / (time.perf_counter() - started)


def paced(callers: Sequence[Caller], rate: float, seconds: float) -> list[float]:
    """Each request's latency. They are due at random moments, and a late start counts against the server."""
    dice, idle, due_at, latencies = random.Random(1), deque(callers), {}, []
    gaps = (dice.expovariate(rate) for _ in range(int(rate * seconds)))
    with _listening(callers) as selector:
        moments = deque(itertools.accumulate(gaps, initial=time.perf_counter()))
        while moments or due_at:
            while moments and idle and moments[0] <= time.perf_counter():
                caller = idle.popleft()
                due_at[caller] = moments.popleft()
                caller.send()
            for caller in _answered(selector, moments[0] - time.perf_counter() if moments and idle else None):
                latencies.append(time.perf_counter() - due_at.pop(caller))
                idle.append(caller)
    return latencies


def _listening(callers: Sequence[Caller]) -> selectors.BaseSelector:
    selector = selectors.DefaultSelector()
    for caller in callers:
        selector.register(caller.socket, selectors.EVENT_READ, caller)
    return selector


def _answered(selector: selectors.BaseSelector, seconds: float | None) -> list[Caller]:
    ready = selector.select(PATIENCE_SECONDS if seconds is None else seconds)
    if not ready and seconds is None:
        raise SystemExit(f"the server answered nothing in {PATIENCE_SECONDS} s")
    return [key.data for key, _ in ready if key.data.receive()]
