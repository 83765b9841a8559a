"""What Grid Engine says of a CE's queues: their slots, their limits, and how they count a resource."""

import itertools
import re
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree

from dirac_wms.agents.batch.errors import BatchError
from dirac_wms.agents.batch.runner import Result, Runner
from dirac_wms.wire.messages import Resources

# A soft limit ends a job too, after a warning. Those on CPU time are for each slot, which a pilot keeps busy.
_TIME_LIMITS = ("h_rt", "s_rt", "h_cpu", "s_cpu")
_OUT_OF_SERVICE = re.compile(r"[cdsuEoCD]")
_MOST_GPUS = 16


class _Instance(NamedTuple):
    """One queue on one host."""

    host: str
    slots: int
    used: int
    in_service: bool
    values: dict[str, str]
    sources: dict[str, str]  # of each value: f is a fixed limit, l a load, and c what is left of a consumable


class SgeQueue:
    """With no name, it is every queue that admits the account."""

    def __init__(self, runner: Runner, name: str) -> None:
        self._runner = runner
        self.name = name
        self._consumables: dict[str, str] = {}

    def qstat(self, *words: str) -> Element:
        result = self._qstat(*words)
        if self.name and _is_empty(result):
            raise BatchError(f"qstat knows no queue {self.name}")
        return document(result)

    def slots(self) -> tuple[int, int]:
        """Those in service, and how many of them are in use. Queues on one host share its slots."""
        hosts: dict[str, tuple[int, int]] = {}
        for each in self._instances():
            most, used = hosts.get(each.host, (0, 0))
            hosts[each.host] = (max(most, each.slots * each.in_service), used + each.used)
        return sum(most for most, _ in hosts.values()), sum(min(pair) for pair in hosts.values())

    def longest_seconds(self) -> int:
        """The scheduler picks a queue that allows a job's time, so the most generous one counts."""
        limits = [
            min(filter(None, map(_seconds, each.values.values())), default=0)
            for each in self._instances("-F", ",".join(_TIME_LIMITS))
        ]
        return max(limits) if limits and all(limits) else 0

    def largest_node(self, environment: str, memory: str, gpu: str) -> Resources | None:
        if not (instances := self._instances("-F", f"mem_total,{memory}")):
            return None
        # A job gets several slots only through a parallel environment that its queue lists.
        cores = max((each.slots for each in self._matching("-pe", environment)), default=1)

        def memory_mb(instance: _Instance) -> int:
            limit = _megabytes(instance.values[memory]) if instance.sources.get(memory) == "f" else 0
            limits = (_megabytes(instance.values.get("mem_total", "")), limit * min(cores, instance.slots))
            return min(filter(None, limits), default=0)

        # qstat shows how much of a consumable is left, but matches a request against all of it.
        counts = range(1, _MOST_GPUS + 1)
        gpus = max(itertools.takewhile(lambda n: self._matching("-l", f"{gpu}={n}"), counts), default=0)
        return {"cores": cores, "memory_mb": max(map(memory_mb, instances)), "disk_mb": 0, "gpus": gpus}

    def has_load_value(self, resources: list[str]) -> bool:
        return any("l" in each.sources.values() for each in self._instances("-F", ",".join(resources)))

    def is_per_slot(self, resource: str, otherwise: bool) -> bool:
        """Whether a request is multiplied by the job's slots, as a plain limit is too."""
        if not self._consumables:
            rows = (line.split() for line in self._runner.ask_if_able(["qconf", "-sc"]).splitlines())
            self._consumables = {name: row[5] for row in rows if len(row) > 5 for name in row[:2]}
        consumable = self._consumables.get(resource)
        if consumable == "NO":
            return resource.startswith(("h_", "s_"))
        return consumable == "YES" if consumable in ("YES", "JOB", "HOST") else otherwise

    def _qstat(self, *words: str) -> Result:
        return self._runner.run(["qstat", "-xml", *words, *(("-q", self.name) if self.name else ())])

    def _instances(self, *words: str) -> list[_Instance]:
        return _read_instances(self.qstat("-f", "-U", self._runner.user(), *words))

    def _matching(self, *words: str) -> list[_Instance]:
        """qstat fails if there is none, or no such environment or resource."""
        result = self._qstat("-f", "-U", self._runner.user(), *words)
        if result.code and re.search(r"commlib|qmaster|gdi", result.complaint):
            raise BatchError(result.complaint)
        return [] if result.code else _read_instances(document(result))


def document(result: Result) -> Element:
    found = re.search(r"<job_info\b(.*</job_info>|[^>]*/>)", result.stdout, re.DOTALL)
    if result.code or not found:
        raise BatchError(result.complaint)
    try:
        return ElementTree.fromstring(found[0])
    except ParseError as error:
        raise BatchError(f"can't read qstat's answer: {error}") from None


def _is_empty(result: Result) -> bool:
    return bool(result.code) and not (result.stdout + result.stderr).strip()


def _read_instances(listing: Element) -> list[_Instance]:
    """Those that take batch jobs."""
    return [
        _Instance(
            host=each.findtext("name", "").partition("@")[2],
            slots=int(each.findtext("slots_total") or 0),
            used=int(each.findtext("slots_used") or 0),
            in_service=not _OUT_OF_SERVICE.search(each.findtext("state", "")),
            values={it.get("name", ""): it.text or "" for it in each.iter("resource")},
            sources={it.get("name", ""): it.get("type", "")[-1:].lower() for it in each.iter("resource")},
        )
        for each in listing.iter("Queue-List")
        if re.search("[BP]", each.findtext("qtype", ""))
    ]


def _seconds(text: str) -> int:
    found = re.fullmatch(r"(?:(\d+):)?(\d+):(\d+):(\d+)", text)
    days, hours, minutes, seconds = map(int, found.groups("0")) if found else (0, 0, 0, 0)
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _megabytes(text: str) -> int:
    found = re.fullmatch(r"([\d.]+)([KMGT])", text)
    return int(float(found[1]) * 1024.0 ** ("KMGT".index(found[2]) - 1)) if found else 0
