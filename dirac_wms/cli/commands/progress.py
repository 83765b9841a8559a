"""How far jobs have come."""

from collections.abc import Sequence

from dirac_wms.cli.command_line import CommandLine, selected_ids
from dirac_wms.cli.display import show_jobs
from dirac_wms.cli.exit_codes import JOB_FAILED, OK, UNREACHABLE
from dirac_wms.cli.reporter import connect
from dirac_wms.cli.text import complain
from dirac_wms.cli.values import duration_seconds
from dirac_wms.client import JobRecord
from dirac_wms.core.errors import TimedOut
from dirac_wms.core.states import State


def status(line: CommandLine) -> int:
    line.explain(
        "A parent's line ends with the share of its subjobs in each state.",
        examples=["dirac-wms status 11", "dirac-wms status 10-20,25 --json", "dirac-wms status -f ids.txt"],
    )
    line.add_ids()
    line.add_json()
    args = line.parse()
    ids = selected_ids(args)
    with connect() as client:
        jobs = client.status(ids, group=args.group)
    show_jobs(jobs, args.json)
    return OK


def wait(line: CommandLine) -> int:
    line.explain(
        "Prints their states, and exits with 0 if all are Outputready, with 1 if any\n"
        "failed or was killed, and with 3 if the time ran out.",
        examples=["dirac-wms wait 11 && dirac-wms output 11", "dirac-wms wait -g calibration --timeout 2h"],
    )
    line.add_ids()
    line.add_argument(
        "--timeout", type=duration_seconds, metavar="SECONDS", help="give up after this long; 10m and 2h work"
    )
    line.add_json()
    args = line.parse()
    ids = selected_ids(args)
    timed_out = ""
    with connect() as client:
        try:
            jobs = client.wait(ids, group=args.group, timeout_seconds=args.timeout)
        except TimedOut as error:
            timed_out = error.message
            jobs = client.status(ids, group=args.group)
    show_jobs(jobs, args.json)
    if timed_out:
        complain(timed_out)
        return UNREACHABLE
    return verdict(jobs)


def verdict(jobs: Sequence[JobRecord]) -> int:
    return OK if all(job["Status"] == State.OUTPUTREADY for job in jobs) else JOB_FAILED
