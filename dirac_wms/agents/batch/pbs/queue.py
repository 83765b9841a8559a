"""What a PBS Pro or Torque server says of a CE's queue: its length, its limits and its nodes."""

import math
import re
import time
from collections.abc import Callable, Mapping

from dirac_wms.agents.batch.errors import BatchError
from dirac_wms.agents.batch.fixed_requests import clock_seconds
from dirac_wms.agents.batch.pbs import qstat
from dirac_wms.agents.batch.runner import Runner
from dirac_wms.wire.messages import Resources

_KEEP_SECONDS = 300
# Slurm's `qstat -q` always exits as if for an unknown job.
_SUCCESS = (0, qstat.UNKNOWN_JOB_CODE)

_Attributes = Mapping[str, str]


class PbsQueue:
    """A routing queue stands for the queues that it leads to. With no name, it is the server's default."""

    def __init__(self, runner: Runner, destination: str) -> None:
        self._runner = runner
        self._name, _, self._server = destination.partition("@")
        self.at_server = [f"@{self._server}"] if self._server else []
        self._kept: dict[str, tuple[float, str]] = {}

    def count_waiting(self) -> int:
        """Not the jobs that are held, or wait for a start time, which `qstat -q` would add."""
        queues = self._reached(self._queues())
        counts = [re.search(r"Queued: *(\d+)", each.get("state_count", "")) for each in queues]
        if any(counts):
            return sum(int(count[1]) for count in counts if count)
        # Slurm's imitation has no state_count.
        return qstat.waiting(self._qstat("-q"), self._name) or 0

    def longest_seconds(self) -> int:
        limit = self._limit(self._queues(), "walltime", clock_seconds)
        return 0 if limit == math.inf else int(limit)

    def count_cpus(self) -> int:
        return sum(node.cpus for node in self._nodes(self._queues()) if node.in_service)

    def idle_share(self) -> float:
        nodes = [node for node in self._nodes(self._queues()) if node.in_service]
        return sum(node.idle_cpus for node in nodes) / (sum(node.cpus for node in nodes) or 1)

    def largest_node(self) -> Resources | None:
        queues = self._queues()
        if not (nodes := [node for node in self._nodes(queues) if node.cpus]):
            return None

        def most(values: list[int], resource: str, read: Callable[[str], int]) -> int:
            return int(min(max(values), self._limit(queues, resource, read)))

        return {
            "cores": most([node.cpus for node in nodes], "ncpus", qstat.number),
            "memory_mb": most([node.memory_mb for node in nodes], "mem", qstat.megabytes),
            "disk_mb": 0,
            "gpus": most([node.gpus for node in nodes], "ngpus", qstat.number),
        }

    def _qstat(self, *options: str) -> str:
        result = self._runner.run(["qstat", *options, *self.at_server])
        if result.code not in _SUCCESS or re.search(r"^qstat:", result.stderr, re.MULTILINE):
            raise BatchError(result.complaint)
        return result.stdout

    def _queues(self) -> dict[str, _Attributes]:
        queues: dict[str, _Attributes] = dict(qstat.records("Queue", self._qstat("-f", "-Q")))
        if not queues or (self._name and self._name not in queues):
            raise BatchError(f"qstat -Q lists no queue {self._name}".rstrip())
        return queues

    def _keep(self, *words: str) -> str:
        """The output of a command that is slow, or whose answer seldom changes. Some sites hide it."""
        stale_at, text = self._kept.get(words[0], (0.0, ""))
        if time.monotonic() >= stale_at:
            text = self._runner.ask_if_able(words)
            self._kept[words[0]] = (time.monotonic() + _KEEP_SECONDS, text)
        return text

    def _server_attributes(self) -> _Attributes:
        listing = self._keep("qstat", "-f", "-B", *filter(None, [self._server]))
        return next((attributes for _, attributes in qstat.records("Server", listing)), {})

    def _entries(self, queues: Mapping[str, _Attributes]) -> list[str]:
        name = self._name or self._server_attributes().get("default_queue", "")
        return [name] if name in queues else list(queues)

    def _reached(self, queues: Mapping[str, _Attributes]) -> list[_Attributes]:
        """Each with its name, under the key `name`."""
        names = self._entries(queues)
        for name in names:
            names += [each for each in _destinations(queues[name]) if each in queues and each not in names]
        return [{**queues[name], "name": name} for name in names]

    def _limit(self, queues: Mapping[str, _Attributes], resource: str, read: Callable[[str], int]) -> float:
        """The most that any route allows. The server's limit holds where a queue has none."""
        key = f"resources_max.{resource}"
        server = self._server_attributes()

        def through(name: str, passed: frozenset[str]) -> float:
            queue = queues.get(name)
            if queue is None:  # it is another server's
                return math.inf
            if name in passed or (passed and queue.get("enabled") == "False"):
                return 0
            own = read(text) if (text := queue.get(key) or server.get(key)) else math.inf
            onward = [through(each, passed | {name}) for each in _destinations(queue)]
            return min(own, max(onward, default=own))

        return max(through(name, frozenset()) for name in self._entries(queues))

    def _nodes(self, queues: Mapping[str, _Attributes]) -> list[qstat.Node]:
        """Those that serve the queue, or all if that can't be told."""
        nodes = qstat.nodes(self._keep("pbsnodes", "-a", *(("-s", self._server) if self._server else ())))
        ends = [queue for queue in self._reached(queues) if not _destinations(queue)]
        tied = {node.attributes.get("queue", "") for node in nodes}
        return [node for node in nodes if any(_serves(node.attributes, it, tied) for it in ends)] or nodes


def _destinations(queue: _Attributes) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^,\s]+", queue.get("route_destinations", ""))))


def _serves(node: _Attributes, queue: _Attributes, tied: set[str]) -> bool:
    """PBS Pro ties nodes to a queue by name or by a default resource, and Torque by a property."""
    if node.get("queue", "") != (queue["name"] if queue["name"] in tied else ""):
        return False
    wanted = {
        key.replace("default_chunk.", "resources_available."): value
        for key, value in queue.items()
        if key.startswith("default_chunk.") and value[:1].isalpha() and value != "False"
    }
    if needed := queue.get("resources_default.neednodes"):
        wanted["properties"] = needed
    return all(value in node.get(key, "").split(",") for key, value in wanted.items())
