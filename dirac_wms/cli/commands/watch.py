"""Prints state changes as they happen."""

import json

from dirac_wms.cli.command_line import CommandLine, selected_ids
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.text import note, printable
from dirac_wms.cli.exit_codes import OK
from dirac_wms.client.events import BEGINNING, Event, Subscription
from dirac_wms.core.errors import Unavailable


def watch(line: CommandLine) -> int:
    line.explain(
        "Named jobs are followed from their submission until all have ended. With none\n"
        "named it follows all of yours, or for an operator everyone's, from now on.\n"
        "With --json each line is an object, whose Cursor says where to go on from.",
        examples=[
            "dirac-wms watch 11",
            "dirac-wms watch --no-subjobs",
            "dirac-wms watch --cursor 5210 --json",
        ],
    )
    line.add_ids()
    line.add_argument("--owner", default="", help="only this owner's jobs")
    line.add_argument("--cursor", help="start after this event; 0 is the beginning, and `now` is now")
    line.add_argument("--no-subjobs", action="store_true", help="show parents without their subjobs")
    line.add_argument("--forever", action="store_true", help="go on when the named jobs have ended")
    line.add_json()
    args = line.parse()
    named = bool(args.ids or args.id_files or args.group)
    cursor = args.cursor or (BEGINNING if named else "now")
    with connect() as client:
        subscription = Subscription(
            client,
            selected_ids(args) if named else (),
            group=args.group,
            owner=args.owner,
            cursor="" if cursor == "now" else cursor,
            subjobs=not args.no_subjobs,
            until_final=named and not args.forever,
        )
        printed = subscription.cursor
        try:
            for event in subscription:
                print(json.dumps(event) if args.json else _describe(event), flush=True)
                printed = event["Cursor"]
        except (KeyboardInterrupt, SystemExit, Unavailable):
            note(f"To go on from here, add --cursor {printed}")
            raise
    return OK


def _describe(event: Event) -> str:
    return printable("{Time} JobID={JobID} Status={Status}; MinorStatus={MinorStatus};".format_map(event))
