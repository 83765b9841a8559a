"""Commands that change jobs. Each exits with 2 if any job was refused, having changed the others."""

import argparse
from collections.abc import Callable, Mapping
from typing import Any

from dirac_wms.cli.command_line import CommandLine, selected_ids
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.text import complain, plural, print_json
from dirac_wms.cli.exit_codes import OK, REFUSED
from dirac_wms.client import Changes, Client
from dirac_wms.core.errors import BadInput

_REFUSALS_SHOWN = 20


def kill(line: CommandLine) -> int:
    line.explain(
        "A running payload is stopped with all its processes, and its logs are kept.",
        examples=["dirac-wms kill 11", "dirac-wms kill -g calibration"],
    )
    return change(parse(line), "Killed", Client.kill)


def hold(line: CommandLine) -> int:
    line.explain(
        "A job that is running can't be held. `release` undoes this.",
        examples=['dirac-wms hold 10-20 --reason "waiting for the new geometry"'],
    )
    line.add_argument("--reason", default="", metavar="TEXT", help="shown as the jobs' MinorStatus")
    args = parse(line)
    return change(args, "Held", Client.hold, reason=args.reason)


def release(line: CommandLine) -> int:
    line.explain(examples=["dirac-wms release 10-20"])
    return change(parse(line), "Released", Client.release)


def close(line: CommandLine) -> int:
    line.explain(
        "It first waits for the uploads and jobs that could still add a file, and takes every\n"
        "file that is there by then. So the stages of a production can be closed in any order.",
        examples=["dirac-wms close 11 && dirac-wms wait 11", "dirac-wms close -g run3"],
    )
    line.add_argument(
        "--partial", action="store_true", help="leave out the files that it can't take, as beyond MaxSubjobs"
    )
    args = parse(line)
    return change(args, "Closed", Client.close_campaign, partial=args.partial)


def reschedule(line: CommandLine) -> int:
    line.explain(
        "On a parent it redoes just the subjobs that failed or were killed. Of an archived job it "
        "submits a copy, and prints the new id.",
        examples=["dirac-wms reschedule 11"],
    )
    return change(parse(line), "Rescheduled", Client.reschedule)


def modify(line: CommandLine) -> int:
    line.usage = "%(prog)s [-h] [-f FILE] [-g JOBGROUP] [--json] [IDS ...] NAME=VALUE ..."
    line.explain(
        "The jobs must not be running. Each VALUE is written as in a JDL file.",
        examples=[
            "dirac-wms modify 11 Memory=4GB Priority=5",
            """dirac-wms modify -g calibration 'Site={"north", "south"}'""",
        ],
    )
    args = parse(line)
    pairs = [word.split("=", 1) for word in args.ids if "=" in word]
    args.ids = [word for word in args.ids if "=" not in word]
    if not pairs or not all(name.strip() for name, _ in pairs):
        raise BadInput("say what to change as NAME=VALUE, such as Memory=4GB")
    return change(args, "Modified", Client.modify, changes={name.strip(): value for name, value in pairs})


def delete(line: CommandLine) -> int:
    line.explain(
        "They leave the lists, while `status`, `history` and accounting still know them.",
        examples=["dirac-wms delete 11", "dirac-wms delete --sandboxes -g calibration"],
    )
    line.add_argument(
        "--sandboxes", action="store_true", help="also delete their input, output and logs for good"
    )
    args = parse(line)
    return change(args, "Deleted", Client.delete, sandboxes=args.sandboxes)


def parse(line: CommandLine) -> argparse.Namespace:
    line.add_ids()
    line.add_json()
    return line.parse()


def change(args: argparse.Namespace, verb: str, method: Callable[..., Changes], **options: object) -> int:
    ids = selected_ids(args)
    with connect() as client:
        result = method(client, ids, group=args.group, **options)
    refused = result["refused"]
    if args.json:
        print_json(result)
    elif result["changed"] or not refused:
        print(f"{verb} {plural(result['changed'], 'job')}")
    extras: Mapping[str, Any] = result
    for copy in () if args.json else extras.get("copies", ()):
        print(f"JobID = {copy['CopyID']} (a copy of the archived job {copy['JobID']})")
    for note in extras.get("postponed", [])[:_REFUSALS_SHOWN]:
        complain(f"job {note['JobID']} will be archived later: {note['Reason']}")
    for refusal in refused[:_REFUSALS_SHOWN]:
        complain(f"job {refusal['JobID']}: {refusal['Reason']}")
    if len(refused) > _REFUSALS_SHOWN:
        complain(f"{len(refused) - _REFUSALS_SHOWN:,} more were refused; --json lists them")
    return REFUSED if refused else OK
