"""Sends jobs to the server."""

import os
from typing import BinaryIO

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import Reporter, connect
from dirac_wms.cli.display.text import print_json
from dirac_wms.cli.exit_codes import OK
from dirac_wms.client import JobRecord


def submit(line: CommandLine) -> int:
    line.explain(
        "Prints `JobID = 11` for each file: the parent's id if there are subjobs. Every\n"
        "file is read and packed before any is sent, so a mistake in one stores nothing.",
        examples=[
            "dirac-wms submit job.jdl",
            "dirac-wms submit scan/*.jdl -f ids.txt",
            "dirac-wms submit nightly.jdl --request-id nightly-2026-12-19",
        ],
    )
    line.add_argument("files", nargs="+", metavar="FILE", help="JDL files")
    line.add_argument("-f", "--file", dest="id_file", metavar="IDFILE", help="append the ids, one a line")
    line.add_argument(
        "--request-id", default="", metavar="ID", help="with the same ID, a repeat gives the same jobs"
    )
    line.add_argument("--hold", action="store_true", help="keep the jobs from starting until `release`")
    line.add_jdl_options()
    line.add_json()
    args = line.parse()
    if args.id_file:
        _check_writable(args.id_file)
    reporter = Reporter()
    jobs: list[JobRecord] = []
    try:
        with connect(reporter) as client:
            for job in client.submit_many(
                args.files, request_id=args.request_id, hold=args.hold, args=args.arg, dialect=args.dialect
            ):
                jobs.append(job)
                reporter.clear()
                if args.id_file:
                    _append_id(args.id_file, job["JobID"])
    finally:
        # Jobs that were stored before a fault are reported too. None is reported before the last is sent,
        # since a closed pipe would then stop the rest.
        if args.json and jobs:
            print_json(jobs)
        elif not args.json:
            for job in jobs:
                print(f"JobID = {job['JobID']}")
    return OK


def _check_writable(name: str) -> None:
    """Raises OSError now, rather than once there are jobs whose ids have nowhere to go."""
    existed = os.path.lexists(name)
    open(name, "ab").close()
    if not existed:
        os.unlink(name)


def _append_id(name: str, job: int) -> None:
    with open(name, "ab") as file:
        file.write(b"%s%d\n" % (b"\n" if _ends_mid_line(name, file) else b"", job))


def _ends_mid_line(name: str, appending: BinaryIO) -> bool:
    if not appending.seekable() or not appending.tell():
        return False
    with open(name, "rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) != b"\n"
