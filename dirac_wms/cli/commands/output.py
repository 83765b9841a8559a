"""The commands that fetch and show jobs' output and logs."""

import os
import sys
from collections.abc import Sequence
from typing import Literal

from dirac_wms.cli.command_line import CommandLine, selected_ids
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.text import complain, note, plural, print_json, print_verbatim, printable, warn
from dirac_wms.cli.exit_codes import OK, REFUSED
from dirac_wms.cli.values import count, one_id
from dirac_wms.client import Client, JobOutput, JobRecord
from dirac_wms.client.failures import failed_example, failure_lines
from dirac_wms.core.states import FINAL

_MERGES_NAMED = 10


def output(line: CommandLine) -> int:
    line.explain(
        "Standard output and error always come back, from failed jobs too. A parent's\n"
        "folder has the merged output and receipt.json, or else a folder for each subjob.\n"
        "A job's folder that is already there with other content is renamed to JOBID.~1~.",
        examples=["dirac-wms output 11", "dirac-wms output -f ids.txt -D results"],
    )
    line.add_ids()
    line.add_output_folder()
    line.add_argument("--subjobs", action="store_true", help="each subjob's output, even if there is a merge")
    line.add_json()
    args = line.parse()
    ids = selected_ids(args)
    with connect() as client:
        outputs = client.output(ids, args.dir, group=args.group, subjobs=args.subjobs)
    if args.json:
        print_json(outputs)
    else:
        for summary in describe_folders(outputs):
            print(summary)
    return _explain_gaps(outputs)


def logs(line: CommandLine) -> int:
    line.explain(
        "It prints the last megabyte at most. `output` fetches the whole of it.\n"
        "--follow prints all of it as it is written, from its start until the job ends.\n"
        "For a parent it prints the standard error of a subjob with the most common failure.",
        examples=["dirac-wms logs 11", "dirac-wms logs 11 --stderr", "dirac-wms logs 11 --follow"],
    )
    line.add_argument("id", type=one_id, metavar="ID", help="a job's id")
    line.add_argument("--stderr", action="store_true", help="print its standard error instead")
    either = line.add_mutually_exclusive_group()
    either.add_argument("-f", "--follow", action="store_true", help="go on printing until the job ends")
    either.add_argument(
        "--attempt", type=count, default=0, metavar="N", help="print this attempt's, such as a second one's"
    )
    line.add_json()
    args = line.parse()
    stream: Literal["stdout", "stderr"] = "stderr" if args.stderr else "stdout"
    with connect() as client:
        job, parent = args.id, None
        if "Subjobs" in (record := client.status(job)[0]):
            parent, example = record, failed_example(client, record)
            job, stream = example["JobID"], "stderr" if args.stderr else _telling_stream(client, example)
            which = "standard error" if stream == "stderr" else "standard output"
            note(f"Job {args.id} is a parent. This is the {which} of its failed subjob {job}:")
        if args.follow:
            from dirac_wms.cli.display.follow_log import print_as_it_comes

            print_as_it_comes(client, job, stream, args.json)
        elif args.json:
            print_json({"JobID": job, "Text": client.log(job, stream, args.attempt).decode(errors="replace")})
        else:
            print_verbatim(client.log(job, stream, args.attempt))
    if parent:
        sys.stdout.flush()
        note("\n".join(["", *failure_lines(parent), _how_to_go_on(parent, job)]))
    return OK


def _telling_stream(client: Client, job: JobRecord) -> Literal["stdout", "stderr"]:
    """Standard error is empty if the program complains on standard output, or the JDL joins the two."""
    return (
        "stderr" if client.session.call("getJobLog", id=job["JobID"], stream="stderr")["data"] else "stdout"
    )


def _how_to_go_on(parent: JobRecord, shown: int) -> str:
    others = [cause["JobID"] for cause in parent.get("FailureCauses", []) if cause["JobID"] != shown]
    if others:
        return f"For another cause, name its subjob: `dirac-wms logs {others[0]} --stderr`"
    return f"For one stream of this subjob: `dirac-wms logs {shown}`, with or without --stderr"


def describe_folders(outputs: Sequence[JobOutput]) -> list[str]:
    """A line for each job, and one for all of a parent's subjobs."""
    lines = []
    for job, family in _families(outputs).items():
        merged = [member["Folder"] for member in family if member["Folder"] and member["Receipt"]]
        if len(merged) > _MERGES_NAMED:
            place = printable(os.path.commonpath(merged))
            lines.append(f"The {len(merged):,} merged outputs of job {job} are in {place}/")
        else:
            lines += (f"The merged output of job {job} is in {printable(folder)}/" for folder in merged)
        family = [member for member in family if not member["Receipt"]]
        folders = [member["Folder"] for member in family if member["Folder"]]
        if len(folders) > 1:
            place = printable(os.path.commonpath(folders))
            lines.append(
                f"The output of job {job}'s {len(folders):,} {'other ' * bool(merged)}subjobs is in {place}/"
            )
        elif folders:
            owner = next(member["JobID"] for member in family if member["Folder"])
            lines.append(f"The output of job {owner} is in {printable(folders[0])}/")
    return lines


def _explain_gaps(outputs: Sequence[JobOutput]) -> int:
    """Asking too early is refused, so that a script doesn't go on with nothing."""
    code = OK
    for job, family in _families(outputs).items():
        gaps = [member for member in family if not member["Folder"]]
        if not gaps:
            continue
        early = any(member["Status"] not in FINAL for member in gaps)
        lack = "no output yet" if early else "no output"
        if family[0]["ParentID"] is None and len(family) == 1:
            message = f"job {job} is {gaps[0]['Status']}, and has {lack}"
        else:
            message = f"job {job} has {lack} from {plural(len(gaps), 'subjob')}"
        if early and len(gaps) == len(family):
            complain(message)
            code = REFUSED
        else:
            warn(message)
    return code


def _families(outputs: Sequence[JobOutput]) -> dict[int, list[JobOutput]]:
    families: dict[int, list[JobOutput]] = {}
    for job in outputs:
        families.setdefault(job["ParentID"] or job["JobID"], []).append(job)
    return families
