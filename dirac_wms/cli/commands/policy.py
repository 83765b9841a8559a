"""Which jobs may start where, and the nodes that get none."""

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.tables import show_table
from dirac_wms.cli.display.text import print_json, printable
from dirac_wms.cli.exit_codes import OK
from dirac_wms.core.errors import BadInput


def policy(line: CommandLine) -> int:
    line.explain("A row with a CE comes from that CE's settings.", examples=["dirac-wms policy"])
    return _list(line, "listPolicies", ("Scope", "Subject", "CE", "Name", "Value"))


def policy_set(line: CommandLine) -> int:
    line.explain(
        "For operators, and for a site's agent token with --site. It binds waiting jobs and running\n"
        "pilots at once. The names are Start, Preempt, BannedUsers and, except for a site, Isolation\n"
        "and CredentialSites. An empty value takes the setting away.",
        examples=[
            "dirac-wms policy set 'Start=ImageSize<=GLIDEIN_MaxMemMBs*1024' Isolation=REQUIRED",
            "dirac-wms policy set --site north BannedUsers=ana,bob",
        ],
    )
    line.add_argument("changes", nargs="+", metavar="NAME=VALUE", help="a setting and its new value")
    line.add_argument("--site", default="", help="change this site's policy")
    line.add_argument("--group", default="", help="change this group's policy")
    line.add_json()
    args = line.parse()
    if bare := next((word for word in args.changes if "=" not in word), None):
        raise BadInput(f"{bare[:100]!r} must have the form NAME=VALUE; quote an expression for the shell")
    changes = dict(word.split("=", 1) for word in args.changes)
    with connect() as client:
        client.session.call("setPolicy", changes=changes, site=args.site, group=args.group)
    whose = f"site {args.site}" if args.site else f"group {args.group}" if args.group else "collaboration"
    if args.json:
        print_json({"Site": args.site, "Group": args.group, "Changes": changes})
    else:
        print(printable(f"The policy of the {whose} is changed"))
    return OK


def nodes(line: CommandLine) -> int:
    line.explain("For operators and sites' agent tokens.", examples=["dirac-wms nodes"])
    return _list(line, "listNodes", ("Node", "State", "Failures", "Since", "NextProbe", "Reason"))


def nodes_release(line: CommandLine) -> int:
    line.explain(
        "For operators and the site's agent token. A node that works is also released by its next probe.",
        examples=["dirac-wms nodes release north/wn042"],
    )
    line.add_argument("node", metavar="SITE/HOST", help="its name in `nodes`")
    line.add_json()
    args = line.parse()
    with connect() as client:
        client.session.call_once("releaseNode", node=args.node)
    if args.json:
        print_json({"Node": args.node})
    else:
        print(printable(f"Node {args.node} is released"))
    return OK


def _list(line: CommandLine, operation: str, columns: tuple[str, ...]) -> int:
    line.add_json()
    args = line.parse()
    with connect() as client:
        found = client.session.call(operation)
    if args.json:
        print_json(found)
    else:
        show_table(columns, ([record[name] or "" for name in columns] for record in found))
    return OK
