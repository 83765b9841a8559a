"""What a local HTCondor pool's slots can hold, from `condor_status`."""

import json
import re
from typing import Any

import msgspec

from dirac_wms.agents.batch.errors import BatchError
from dirac_wms.agents.batch.runner import Runner
from dirac_wms.wire.messages import Resources

# A partitionable slot shows what is left of each, and has its whole size under `TotalSlot` and that name.
_RESOURCES = ("Cpus", "Memory", "Disk", "GPUs")
_WHOLE_SLOTS = "DynamicSlot =!= true"
_JSON = re.compile(r"^(\[\s*(\{|\]|\Z)|\{)", re.MULTILINE)


def count_cpus(runner: Runner) -> int:
    return sum(row[0] for row in _numbers(runner, "true", ["Cpus"]))


def has_free(runner: Runner, cores: int, memory_mb: int) -> bool:
    free = f'State == "Unclaimed" && Cpus >= {cores} && Memory >= {memory_mb}'
    return bool(_numbers(runner, free, ["Cpus"], "-limit", "1"))


def largest(runner: Runner) -> Resources | None:
    sizes = [f"TotalSlot{name} ?: ({name} ?: 0)" for name in _RESOURCES]
    if _flocks(runner) or not (rows := _numbers(runner, _WHOLE_SLOTS, sizes)):
        return None
    cores, memory_mb, disk_kb, gpus = map(max, zip(*rows, strict=True))
    return {"cores": cores, "memory_mb": memory_mb, "disk_mb": disk_kb // 1024, "gpus": gpus}


def misfit(runner: Runner, batch_id: str) -> str:
    """Why no slot could take the job even if it were empty, or nothing.

    A slot's own policy isn't asked, since it may change with the hour. A pool with no slots may get them
    on demand, so it isn't judged.
    """
    if _flocks(runner):
        return ""
    if not (jobs := parse_ads(runner.ask(["condor_q", "-allusers", "-json", batch_id]), "condor_q")):
        return ""
    job = _class_ad(jobs[0])
    read = {name.rpartition(".")[2] for name in job.externalRefs(job.lookup("Requirements"))}
    names = ",".join(sorted({"Name", *read, *(f"TotalSlot{name}" for name in read | set(_RESOURCES))}))
    listing = runner.ask(["condor_status", "-constraint", _WHOLE_SLOTS, "-json", "-attributes", names])
    slots = parse_ads(listing, "condor_status")
    if not slots or any(_class_ad(_emptied(slot)).matches(job) for slot in slots):
        return ""
    asked = ", ".join(f"Request{it} {job.eval(f'Request{it}')}" for it in _RESOURCES if f"Request{it}" in job)
    return f"none of the {len(slots)} slots could ever meet {asked} and {job.lookup('Requirements')}"


def parse_ads(output: str, program: str) -> list[dict[str, Any]]:
    """From `-json`, among a site's banners. With no ads it prints nothing, not even the brackets."""
    if not (start := _JSON.search(output)):
        return []
    try:
        return msgspec.convert(json.JSONDecoder().raw_decode(output, start.start())[0], list[dict[str, Any]])
    except (ValueError, msgspec.ValidationError) as error:
        raise BatchError(f"can't read {program}'s answer: {error}") from None


def _flocks(runner: Runner) -> bool:
    """Whether the schedd also sends jobs to other pools, whose slots aren't listed here."""
    pools = runner.run(["condor_config_val", "FLOCK_TO"])
    return not pools.code and bool(pools.stdout.strip())


def _emptied(slot: dict[str, Any]) -> dict[str, Any]:
    found = {name.lower(): value for name, value in slot.items()}
    return found | {name[9:]: value for name, value in found.items() if name.startswith("totalslot")}


def _class_ad(values: dict[str, Any]) -> Any:
    # It is slow to load, and most agents never come here.
    import classad2

    # The library knows an expression in JSON only by these escaped slashes.
    return classad2.parseOne(json.dumps(values).replace("/", r"\/"), classad2.ParserType.JSON)


def _numbers(runner: Runner, constraint: str, expressions: list[str], *options: str) -> list[list[int]]:
    """A row for each slot."""
    marked = ['"slot"', *(f"int({each})" for each in expressions)]
    listing = runner.ask(["condor_status", "-constraint", constraint, *options, "-af", *marked])
    rows = re.findall(rf"^slot((?: \d+){{{len(expressions)}}})$", listing, re.MULTILINE)
    return [[int(word) for word in row.split()] for row in rows]
