"""The smallest change to a job that would let some CE take it."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dirac_wms.core.spec import Needs
from dirac_wms.jdl.conditions import clauses
from dirac_wms.services.matching.refusals import Kind
from dirac_wms.services.matching.resources import Resource
from dirac_wms.services.scheduling.limits import Limit
from dirac_wms.services.why.ce_verdicts import Verdict

_CES_TRIED = 5
_CLAUSES_TRIED = 10
# Giving up a named wish weighs as much as cutting a quantity to nothing, and leaving a chosen site more.
_WISH, _PLACE = 1.0, 1.5


class Change(NamedTuple):
    name: str
    text: str  # as `modify` reads it
    field: str
    value: Any
    size: float


def smallest_change(
    needs: Needs, found: Sequence[Verdict], is_taken: Callable[[Needs, Resource], bool]
) -> tuple[dict[str, str], Resource] | None:
    """Each candidate is put to the filter, since it might trip an expression that was true before."""
    options = []
    for verdict in found:
        ce = verdict.prospect.next_pilot
        changes = [_change(refusal.kind, needs, ce) for refusal in verdict.refusals]
        if changes and None not in changes:
            made = [change for change in changes if change]
            options.append((not verdict.prospect.is_served, len(made), sum(c.size for c in made), made, ce))
    for *_, made, ce in sorted(options, key=lambda option: option[:3])[:_CES_TRIED]:
        for variant in _variants(needs, made):
            if is_taken(replace(needs, **{change.field: change.value for change in variant}), ce):
                return {change.name: change.text for change in variant}, ce
    return None


def modify_command(job_id: int, changes: dict[str, str]) -> str:
    return shlex.join(
        ["dirac-wms", "modify", str(job_id), *(f"{name}={text}" for name, text in changes.items())]
    )


def limit_command(limit: Limit, jobs: int, cores: int) -> str:
    """What would raise it to so many jobs and cores."""
    names = zip(("--group", "--owner", "--site", "--type"), limit[:4], strict=True)
    words = [word for option, name in names if name for word in (option, name)]
    for option, most, wanted in (("--jobs", limit.max_jobs, jobs), ("--cores", limit.max_cores, cores)):
        words += [option, str(wanted)] if most is not None and most < wanted else []
    return shlex.join(["dirac-wms", "limits", "set", *words])


def _change(kind: Kind, needs: Needs, ce: Resource) -> Change | None:
    time_name, time_field = (
        ("WallTime", "wall_seconds") if needs.wall_seconds else ("CPUTime", "expected_seconds")
    )
    quantities = {
        Kind.CORES: ("NumberOfProcessors", "cores", ce.total.cores),
        Kind.MEMORY: ("Memory", "memory_mb", ce.total.memory_mb),
        Kind.DISK: ("Disk", "disk_mb", ce.total.disk_mb),
        Kind.GPUS: ("GPUs", "gpus", ce.total.gpus),
        Kind.TIME: (time_name, time_field, ce.total.seconds),
    }
    if kind in quantities:
        name, field, most = quantities[kind]
        text = str(int(most)) if int(most) or kind is Kind.GPUS else ""
        return Change(name, text, field, int(most), 1 - most / getattr(needs, field))
    if kind in (Kind.SITE, Kind.CREDENTIAL):
        return _names("Site", "sites", sorted({*needs.sites, ce.site}), _PLACE)
    if kind is Kind.BANNED_SITE:
        return _names("BannedSites", "banned_sites", [s for s in needs.banned_sites if s != ce.site], _PLACE)
    if kind is Kind.TAG:
        return _names("Tags", "tags", [tag for tag in needs.tags if tag in ce.tags], _WISH)
    if kind is Kind.CE:
        return Change("CEName", "", "ce_name", "", _PLACE)
    if kind is Kind.PLATFORM:
        return Change("Platform", "", "platform", "", _WISH)
    return Change("Requirements", "true", "requirements", "", _WISH) if kind is Kind.REQUIREMENTS else None


def _names(name: str, field: str, values: list[str], size: float) -> Change:
    quoted = ", ".join('"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"' for value in values)
    return Change(name, f"{{{quoted}}}" if values else "", field, tuple(values), size)


def _variants(needs: Needs, made: list[Change]) -> Iterator[list[Change]]:
    """Dropping one clause of Requirements comes before dropping them all."""
    rest = [change for change in made if change.field != "requirements"]
    if len(rest) < len(made):
        parts = [clause.text for clause in clauses(needs.requirements)]
        for index in range(len(parts) if 1 < len(parts) <= _CLAUSES_TRIED else 0):
            kept = parts[:index] + parts[index + 1 :]
            text = kept[0] if len(kept) == 1 else " && ".join(f"({part})" for part in kept)
            yield [*rest, Change("Requirements", text, "requirements", text, _WISH)]
    yield made
