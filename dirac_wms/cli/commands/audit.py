"""The audit trail."""

import json

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.tables import show_table
from dirac_wms.cli.display.text import print_json
from dirac_wms.cli.exit_codes import OK
from dirac_wms.cli.values import count, duration_seconds
from dirac_wms.client.audit import audit_trail

_COLUMNS = ("EntryID", "Time", "Owner", "TokenID", "Action", "Arguments", "Outcome", "Result")


def audit(line: CommandLine) -> int:
    line.explain(
        "For operators. It also lists agents' changes to their sites, and is newest first.",
        examples=["dirac-wms audit --last 7d", "dirac-wms audit --action createToken --json"],
    )
    line.add_argument("--owner", default="", help="only what this operator or agent did")
    line.add_argument("--action", default="", metavar="NAME", help="only this operation, such as killJobs")
    line.add_argument("--last", type=duration_seconds, default=0, metavar="DURATION", help="such as 12h")
    line.add_argument("--limit", type=count, default=100, metavar="N", help="default: %(default)s")
    line.add_json()
    args = line.parse()
    with connect() as client:
        entries = list(audit_trail(client, args.owner, args.action, args.last, args.limit))
    if args.json:
        print_json(entries)
    else:
        show_table(_COLUMNS, ([_cell(entry[name]) for name in _COLUMNS] for entry in entries))
    return OK


def _cell(value: object) -> object:
    if isinstance(value, dict):
        given = ((name, item) for name, item in value.items() if item not in ("", [], {}, None))
        return " ".join(f"{name}={json.dumps(item, ensure_ascii=False)}" for name, item in given)
    return value
