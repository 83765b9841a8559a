"""Why a job waits."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dirac_wms.client.failures import failure_line
from dirac_wms.client.session import Session
from dirac_wms.core.text import last_checkpoint, plural, printable

_VERDICTS_SHOWN = 10
_NAMES_SHOWN = 3


def why_job(session: Session, job_id: int) -> dict[str, Any]:
    return dict(session.call("getWhy", id=job_id))


def why_file(
    session: Session, path: str | os.PathLike[str], args: Sequence[str] = (), dialect: str | None = None
) -> dict[str, Any]:
    """What its jobs would wait for. Nothing is submitted."""
    from dirac_wms import jdl

    description = jdl.load(os.fspath(path), dialect, args)
    for warning in description.warnings:
        session.listener.warned(warning)
    description.require_no_refusal()
    name = os.path.basename(path).encode(errors="replace").decode()
    return dict(session.call("getWhy", jdl=description.text, dialect=description.dialect, fileName=name))


def cause_lines(found: Mapping[str, Any], job_id: int, every_ce: bool) -> list[str]:
    """What `why_job` or `why_file` found, in words."""
    lines = [line for cause in found["Causes"] for line in _cause_lines(cause, job_id, every_ce)]
    if found.get("Sizing"):
        lines[:0] = ["", f"{found['Sizing']}."]
    if found.get("ErrorLine"):
        lines += [f"  Its standard error says: {found['ErrorLine']}", f"    dirac-wms logs {job_id} --stderr"]
    if "Checkpoint" in found:
        lines.append(f"  {last_checkpoint(found['Checkpoint'])}.")
    if failures := found.get("FailureCauses"):
        lines += ["", *map(failure_line, failures), f"    dirac-wms logs {job_id}"]
    return [printable(line) for line in lines]


def _cause_lines(cause: Mapping[str, Any], job_id: int, every_ce: bool) -> Iterator[str]:
    jobs = f"{'at least ' if cause.get('AtLeast') else ''}{plural(cause['Jobs'], 'job')}".capitalize()
    if cause["JobID"] not in (0, job_id):
        who = f"{jobs}, such as {cause['JobID']}: " if cause["Jobs"] > 1 else f"Job {cause['JobID']}: "
    else:
        who = f"{jobs}: " if cause["Jobs"] > 1 or cause["JobID"] != job_id or cause.get("AtLeast") else ""
    yield ""
    yield f"{who}{cause['Reason'].rstrip('.')}."
    for name, awaited in (("jobs", cause.get("WaitsForJobs", [])), ("files", cause.get("WaitsForFiles", []))):
        if len(awaited) > 1:
            yield f"  Among the {name} awaited: {', '.join(map(str, awaited))}"
    if place := cause.get("Line"):
        own, others = place["OwnJobsAhead"], place["OtherJobsAhead"]
        ahead = [f"{own:,} of the owner's jobs"] * bool(own) + [f"about {others:,} of others"] * bool(others)
        yield f"  Place in line: {place['Place']:,}" + (f", behind {' and '.join(ahead)}" if ahead else "")
    yield from _site_lines(cause.get("Sites", []), every_ce)
    if "Help" in cause:
        yield f"  {cause['Help']}"
    if "Command" in cause:
        yield f"    {cause['Command']}"


def _site_lines(sites: Sequence[Mapping[str, Any]], every_ce: bool) -> Iterator[str]:
    """CEs with the same verdict share a line."""
    groups: dict[tuple[str, str], list[str]] = {}
    for site in sites:
        name = f"{site['Site']}/{site['CE']}"
        verdict = "; ".join(obstacle["Reason"] for obstacle in site["Obstacles"]) or "eligible"
        verdict += f" [{site['Note']}]" if site["Note"] else ""
        groups.setdefault((verdict, name if every_ce else ""), []).append(name)
    shown = list(groups.items())[: None if every_ce else _VERDICTS_SHOWN]
    for (verdict, _), names in shown:
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        yield f"  {', '.join(names[:_NAMES_SHOWN])}{more}: {verdict}"
    if hidden := len(sites) - sum(len(names) for _, names in shown):
        yield f"  --all shows {plural(hidden, 'more CE')}"
