"""The pilots that agents have submitted."""

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.tables import show_table
from dirac_wms.cli.display.text import print_json
from dirac_wms.cli.exit_codes import OK

_COLUMNS = ("PilotID", "Site", "CE", "State", "BatchID", "WorkerNode", "Cores", "Jobs", "Created", "Reason")


def pilots(line: CommandLine) -> int:
    line.explain(
        "For operators and agents. Newest first, with the reason why each one ended.",
        examples=["dirac-wms pilots --site north --state running"],
    )
    line.add_argument("--site", default="", help="only this site's")
    line.add_argument(
        "--state", default="", choices=("submitted", "running", "silent", "ended"), help="only those in it"
    )
    line.add_argument("--limit", type=int, default=100, metavar="N", help="at most so many (default: 100)")
    line.add_json()
    args = line.parse()
    with connect() as client:
        found = client.pilots(site=args.site, state=args.state, limit=args.limit)
    if args.json:
        print_json(found)
    else:
        show_table(_COLUMNS, (tuple(pilot[name] for name in _COLUMNS) for pilot in found))
    return OK
