"""How far jobs have come."""

import sys
from collections.abc import Sequence

from dirac_wms.cli.command_line import CommandLine, selected_ids
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.tables import failure_lines, show_jobs
from dirac_wms.cli.display.text import complain, note
from dirac_wms.cli.exit_codes import JOB_FAILED, OK, UNREACHABLE
from dirac_wms.cli.values import duration_seconds
from dirac_wms.client import JobRecord
from dirac_wms.core.errors import TimedOut
from dirac_wms.core.states import State


def status(line: CommandLine) -> int:
    line.explain(
        "A parent's line ends with the share of its subjobs in each state. Indented\n"
        "lines below it give the time left, its stragglers, and its failures by cause.",
        examples=["dirac-wms status 11", "dirac-wms status 10-20,25 --json", "dirac-wms status -f ids.txt"],
    )
    line.add_ids()
    line.add_json()
    args = line.parse()
    ids = selected_ids(args)
    with connect() as client:
        jobs = client.status(ids, group=args.group)
    show_jobs(jobs, args.json, details=True)
    return OK


def wait(line: CommandLine) -> int:
    line.explain(
        "Prints their states, and exits with 0 if all are Outputready, with 1 if any\n"
        "failed or was killed, and with 3 if the time ran out. Meanwhile it shows\n"
        "their progress and failures, and says when a campaign is held.",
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
    show_outcome(jobs, args.json)
    if timed_out:
        complain(timed_out)
        return UNREACHABLE
    return verdict(jobs)


def show_outcome(jobs: Sequence[JobRecord], as_json: bool) -> None:
    """One line for each job on standard output, and then the causes of failures on standard error."""
    show_jobs(jobs, as_json)
    sys.stdout.flush()
    for job in jobs:
        for text in failure_lines(job):
            note(text)


def verdict(jobs: Sequence[JobRecord]) -> int:
    return OK if all(job["Status"] == State.OUTPUTREADY for job in jobs) else JOB_FAILED
