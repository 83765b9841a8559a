"""Says what keeps a job from running."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.exit_codes import OK
from dirac_wms.cli.reporter import connect
from dirac_wms.cli.text import plural, print_json, printable
from dirac_wms.cli.values import job_ids
from dirac_wms.client.why import why_file, why_job

_VERDICTS_SHOWN = 10
_NAMES_SHOWN = 3


def why(line: CommandLine) -> int:
    line.explain(
        "It gives each site's verdict, the place in line and the smallest change that would\n"
        "help. A parent's subjobs are grouped by cause. A file is only read, not submitted.",
        examples=["dirac-wms why 11", "dirac-wms why 11 --all", "dirac-wms why job.jdl"],
    )
    line.add_argument("what", metavar="ID|FILE", help="a job's id, or a JDL file")
    line.add_argument("--all", action="store_true", help="a line for every CE, however many there are")
    line.add_jdl_options()
    line.add_json()
    args = line.parse()
    job_id = int(job_ids(args.what)[0]) if args.what.isascii() and args.what.isdigit() else 0
    with connect() as client:
        session = client.session
        found = why_job(session, job_id) if job_id else why_file(session, args.what, args.arg, args.dialect)
    if args.json:
        print_json(found)
        return OK
    print(
        f"Job {job_id} is {found['Status']}." if job_id else printable(f"If {args.what} were submitted now:")
    )
    for cause in found["Causes"]:
        for text in _cause_lines(cause, job_id, args.all):
            print(printable(text))
    return OK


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
