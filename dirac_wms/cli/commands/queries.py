"""Lists and details of jobs and queues."""

from collections.abc import Mapping, Sequence

from dirac_wms.cli.command_line import CommandLine, selected_ids
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.tables import percentages, show_table
from dirac_wms.cli.display.text import note, print_json, print_verbatim
from dirac_wms.cli.exit_codes import OK
from dirac_wms.cli.values import count, one_id
from dirac_wms.core.states import State

_DEFAULT_LIMIT = 1000
_SITES_SHOWN = 5


def jobs(line: CommandLine) -> int:
    line.explain(
        "Subjobs are listed only with --parent, --status or --site.",
        examples=["dirac-wms jobs --limit 20", "dirac-wms jobs --parent 11 --status Failed"],
    )
    line.add_argument("--parent", type=one_id, default=0, metavar="ID", help="this job's subjobs")
    line.add_argument(
        "--status",
        type=str.capitalize,
        choices=[state.value for state in State],
        metavar="STATE",
        help="one of %(choices)s",
    )
    line.add_argument("--site", default="", help="jobs at this site")
    line.add_argument("--owner", default="", help="this owner's jobs; only an operator sees other people's")
    line.add_argument("-g", "--group", default="", metavar="JOBGROUP", help="the jobs of this JobGroup")
    line.add_argument("--archived", action="store_true", help="list archived jobs instead")
    line.add_argument("--limit", type=count, metavar="N", help=f"at most N jobs (default {_DEFAULT_LIMIT})")
    line.add_json()
    args = line.parse()
    limit = args.limit or _DEFAULT_LIMIT
    with connect() as client:
        found = client.jobs(
            parent=args.parent,
            status=args.status or "",
            site=args.site,
            owner=args.owner,
            group=args.group,
            limit=limit + 1,
            archived=args.archived,
        )
    if args.json:
        print_json(found[:limit])
    else:
        more = ["ErrorLine"] if any(job.get("ErrorLine") for job in found[:limit]) else []
        rows = (
            (
                job["JobID"],
                job["JobName"],
                job["Owner"],
                job["Status"],
                percentages(job.get("Subjobs", {})) or job["MinorStatus"],
                job["Site"],
                f"{job['SubmissionDate']} {job['SubmissionTime']}",
                *(job.get(name) for name in more),
            )
            for job in found[:limit]
        )
        show_table(("JobID", "JobName", "Owner", "Status", "MinorStatus", "Site", "Submitted", *more), rows)
    if len(found) > limit and not args.limit:
        note(f"These are the newest {limit} jobs; --limit shows more.")
    return OK


def history(line: CommandLine) -> int:
    line.explain("Oldest first, and subjobs too. Times are UTC.", examples=["dirac-wms history 11"])
    line.add_ids()
    line.add_json()
    args = line.parse()
    ids = selected_ids(args)
    with connect() as client:
        changes = client.history(ids, group=args.group)
    if args.json:
        print_json(changes)
    else:
        columns = ("JobID", "Attempt", "Time", "Status", "MinorStatus", "Source")
        show_table(columns, ([change[name] for name in columns] for change in changes))
    return OK


def parameters(line: CommandLine) -> int:
    line.explain("They are those of each job's last attempt.", examples=["dirac-wms parameters 11"])
    line.add_ids()
    line.add_json()
    args = line.parse()
    ids = selected_ids(args)
    with connect() as client:
        found = client.parameters(ids, group=args.group)
    if args.json:
        print_json(found)
    else:
        rows = ((job["JobID"], name, value) for job in found for name, value in job["Parameters"].items())
        show_table(("JobID", "Name", "Value"), rows)
    return OK


def jdl(line: CommandLine) -> int:
    line.explain(
        "A subjob gives its parent's, in the version that it has. A parent gives the newest.",
        examples=["dirac-wms jdl 11 > again.jdl", "dirac-wms jdl 11 --version 1"],
    )
    line.add_argument("--version", type=count, default=0, metavar="N", help="that version of a mended job")
    line.add_argument("id", type=one_id, metavar="ID", help="a job's id")
    line.add_json()
    args = line.parse()
    with connect() as client:
        text = client.jdl(args.id, args.version)
    if args.json:
        print_json({"JobID": args.id, "JDL": text})
    else:
        print_verbatim(text.removesuffix("\n").encode(errors="replace") + b"\n")
    return OK


def queues(line: CommandLine) -> int:
    line.explain(
        "Jobs that matching can't tell apart share a queue. Sites are those that fit it.",
        examples=["dirac-wms queues"],
    )
    line.add_json()
    args = line.parse()
    with connect() as client:
        found = client.queues()
    if args.json:
        print_json(found)
    else:
        columns = ("QueueID", "Owner", "Group", "Waiting", "Active", "WaitingCores", "Priority")
        rows = (
            [
                *(queue[name] for name in columns),
                *(_sites(queue["Sites"]), _needs(queue["Needs"]), "; ".join(queue["Limits"])),
            ]
            for queue in found
        )
        show_table((*columns, "Sites", "Needs", "KeptBackBy"), rows)
    return OK


def _sites(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SITES_SHOWN} more" if len(names) > _SITES_SHOWN else ""
    return ",".join(names[:_SITES_SHOWN]) + more or "(none)"


def _needs(needs: Mapping[str, object]) -> str:
    return "; ".join(
        f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in needs.items()
        if value
    )
