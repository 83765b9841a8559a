"""What LSF says of a CE's queue: its limits and its hosts."""

import re
from collections import Counter
from collections.abc import Callable

from dirac_wms.agents.batch.runner import Runner
from dirac_wms.wire.messages import Resources

_DEFAULT = re.compile(r"This is (one of )?the default queue")
# A line of names, and under it a line of values such as `720.0 min of hostA` or `16 G`.
_LIMITS = re.compile(r"^((?: +[A-Z]+LIMIT)+) *\n(.*)", re.MULTILINE)
_VALUE = re.compile(r"(?<!\S)([\d.]+)(?: (min(?: of \S+)?|[KMGTP]))?(?!\S)")
_HOST = re.compile(r"^(\S+) +(\S+) +\S+ +(\d+|-) +\d+ ", re.MULTILINE)
_IN_SERVICE = ("ok", "closed_Full", "closed_Busy", "closed_Excl")
_SIZES = re.compile(r"^(\S+) +\S+ +\S+ +\S+ +(\d+|-) +(?:([\d.]+)([KMGTP])|-) ", re.MULTILINE)
# A host's name is only on the line of its first GPU.
_GPU = re.compile(r"^(\S*) +\d+ +\S", re.MULTILINE)
_PLAIN_HOST = re.compile(r"(?!(?:all|others|allremote|none)\b)\w[\w.-]*")


class LsfQueue:
    """With no name, it is the default queues, of which LSF takes the first that accepts a job."""

    def __init__(self, runner: Runner, name: str) -> None:
        self._runner = runner
        self._names = name.split()

    def longest_seconds(self) -> int:
        return int(_most(self._describe(self._runner.ask), "RUNLIMIT") * 60)

    def count_cpus(self) -> int:
        hosts = self._hosts(self._describe(self._runner.ask_if_able))
        return sum(slots or 0 for state, slots in hosts.values() if state in _IN_SERVICE)

    def largest_node(self) -> Resources | None:
        queues = self._describe(self._runner.ask)
        # A host with no limit on its slots has None, and one that runs no jobs has 0.
        hosts = {name: slots for name, (_, slots) in self._hosts(queues).items() if slots != 0}
        cpus, memory_mb = {}, {}
        for name, count, size, unit in _SIZES.findall(self._runner.ask_if_able(["lshosts", "-w"])):
            cpus[_short(name)], memory_mb[_short(name)] = _number(count), megabytes(size or "0", unit)
        if not (cores := max((slots or cpus.get(name) or 0 for name, slots in hosts.items()), default=0)):
            return None
        most_mb = max(memory_mb.get(name, 0) for name in hosts)
        return {
            "cores": int(min(cores, _most(queues, "TASKLIMIT") or cores)),
            "memory_mb": int(min(filter(None, (most_mb, _most(queues, "MEMLIMIT"))), default=0)),
            "disk_mb": 0,
            "gpus": max((count for name, count in self._gpus().items() if name in hosts), default=0),
        }

    def _describe(self, ask: Callable[[list[str]], str]) -> list[str]:
        """Each queue's part of `bqueues -l`."""
        queues = re.split(r"^QUEUE: ", ask(["bqueues", "-l", *self._names]), flags=re.MULTILINE)[1:]
        return queues if self._names else list(filter(_DEFAULT.search, queues))

    def _hosts(self, queues: list[str]) -> dict[str, tuple[str, int | None]]:
        """By name, the state and slots of the queues' hosts, or of all if they aren't simply listed."""
        lists = [re.search(r"^HOSTS: +(.*)", queue, re.MULTILINE) for queue in queues]
        words = [word for found in lists for word in (found[1].split() if found else ["all"])]
        # A group's name ends with a slash, and a preference is written `+2`.
        names = [word.partition("+")[0].rstrip("/") for word in words if not word.startswith("+")]
        chosen = names if all(map(_PLAIN_HOST.fullmatch, names)) else []
        table = self._runner.ask_if_able(["bhosts", "-w", "-X", *chosen])
        return {_short(name): (state, _number(slots)) for name, state, slots in _HOST.findall(table)}

    def _gpus(self) -> Counter[str]:
        counts, host = Counter[str](), ""
        for name in _GPU.findall(self._runner.ask_if_able(["lshosts", "-gpu", "-w"])):
            host = _short(name) or host
            counts[host] += 1
        return counts


def _most(queues: list[str], name: str) -> float:
    """The most generous of the queues' limits, in minutes, MB or tasks. 0 is none."""
    limits = [_limits(queue).get(name, 0) for queue in queues]
    return max(limits) if limits and all(limits) else 0


def _limits(queue: str) -> dict[str, float]:
    found: dict[str, float] = {}
    # Any defaults come first, under a heading of their own.
    for header, line in _LIMITS.findall(queue.rpartition("MAXIMUM LIMITS:")[2]):
        values = [megabytes(n, unit) if len(unit) == 1 else float(n) for n, unit in _VALUE.findall(line)]
        names = header.replace("PROCLIMIT", "TASKLIMIT").split()
        if "TASKLIMIT" in names:
            # It may have a least and a default number before the most.
            place = names.index("TASKLIMIT")
            del values[place : place + max(0, len(values) - len(names))]
        if len(values) == len(names):
            found |= dict(zip(names, values, strict=True))
    return found


def megabytes(size: str, unit: str) -> float:
    return float(size) * 1024.0 ** ("KMGTP".index(unit) - 1)


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _short(host: str) -> str:
    return host.partition(".")[0]
