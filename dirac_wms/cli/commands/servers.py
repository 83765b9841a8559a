"""The servers that share the database."""

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.tables import show_table
from dirac_wms.cli.display.text import note, print_json
from dirac_wms.cli.exit_codes import OK


def servers(line: CommandLine) -> int:
    line.explain(
        "For operators. A silent server's lease has run out, and others have taken its duties.",
        examples=["dirac-wms servers", "dirac-wms servers --json"],
    )
    line.add_json()
    args = line.parse()
    with connect() as client:
        records = client.session.call("listServers")
    if args.json:
        print_json(records)
    elif not records:
        note("This server uses SQLite, so it is the only one")
    else:
        plain = ("Place", "URL", "State", "Started")
        rows = ([*map(r.get, plain), ",".join(r["Services"]), len(r["Duties"])] for r in records)
        show_table((*plain, "Services", "Duties"), rows)
    return OK
