"""The smallest change to a job that would let some CE take it."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dirac_wms.core.spec import Needs
from dirac_wms.jdl.classads.conditions import clauses
from dirac_wms.jdl.names import NEEDS
from dirac_wms.services.matching.refusals import RefusalKind
from dirac_wms.services.matching.resources import Resource
from dirac_wms.services.scheduling.limits import Limit
from dirac_wms.services.why.ce_verdicts import CeVerdict

_CES_TRIED = 5
_CLAUSES_TRIED = 10
# Giving up a named wish weighs as much as cutting a quantity to nothing, and leaving a chosen site more.
_WISH, _PLACE = 1.0, 1.5


class Change(NamedTuple):
    name: str
    text: str  # as `modify` reads it
    value: Any
    size: float

    @property
    def field(self) -> str:
        return NEEDS[self.name]


def smallest_change(
    needs: Needs, found: Sequence[CeVerdict], is_taken: Callable[[Needs, Resource], bool]
) -> tuple[dict[str, str], Resource] | None:
    """Each candidate is put to the filter, since it might trip an expression that was true before."""
    options = []
    for verdict in found:
        ce = verdict.prospect.next_pilot
        changes = [_change(refusal.kind, needs, verdict.pilot) for refusal in verdict.refusals]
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


def _change(kind: RefusalKind, needs: Needs, ce: Resource) -> Change | None:
    quantities = {
        RefusalKind.CORES: ("NumberOfProcessors", ce.total.cores),
        RefusalKind.MEMORY: ("Memory", ce.total.memory_mb),
        RefusalKind.DISK: ("Disk", ce.total.disk_mb),
        RefusalKind.GPUS: ("GPUs", ce.total.gpus),
        RefusalKind.TIME: ("WallTime" if needs.wall_seconds else "CPUTime", ce.total.seconds),
    }
    if kind in quantities:
        name, most = quantities[kind]
        text = str(int(most)) if int(most) or kind is RefusalKind.GPUS else ""
        return Change(name, text, int(most), 1 - most / getattr(needs, NEEDS[name]))
    if kind in (RefusalKind.SITE, RefusalKind.CREDENTIAL):
        return _names("Site", sorted({*needs.sites, ce.site}), _PLACE)
    if kind is RefusalKind.BANNED_SITE:
        return _names("BannedSites", [s for s in needs.banned_sites if s != ce.site], _PLACE)
    if kind is RefusalKind.TAG:
        return _names("Tags", [tag for tag in needs.tags if tag in ce.tags], _WISH)
    if kind is RefusalKind.CE:
        return Change("CEName", "", "", _PLACE)
    if kind is RefusalKind.PLATFORM:
        return Change("Platform", "", "", _WISH)
    return Change("Requirements", "true", "", _WISH) if kind is RefusalKind.REQUIREMENTS else None


def _names(name: str, values: list[str], size: float) -> Change:
    quoted = ", ".join('"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"' for value in values)
    return Change(name, f"{{{quoted}}}" if values else "", tuple(values), size)


def _variants(needs: Needs, made: list[Change]) -> Iterator[list[Change]]:
    """Dropping one clause of Requirements comes before dropping them all."""
    rest = [change for change in made if change.field != "requirements"]
    if len(rest) < len(made):
        parts = [clause.text for clause in clauses(needs.requirements)]
        for index in range(len(parts) if 1 < len(parts) <= _CLAUSES_TRIED else 0):
            kept = parts[:index] + parts[index + 1 :]
            text = kept[0] if len(kept) == 1 else " && ".join(f"({part})" for part in kept)
            yield [*rest, Change("Requirements", text, text, _WISH)]
    yield made
