"""The files that pilots start with, and their logs."""

import json
from pathlib import Path

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.tables import show_table
from dirac_wms.cli.display.text import plural, print_json, print_verbatim, printable
from dirac_wms.cli.exit_codes import OK


def pilots_log(line: CommandLine) -> int:
    line.explain(
        "For operators, and for the agent's token of the pilot's site.\n"
        "The log of a pilot that still runs is at most a minute old.",
        examples=["dirac-wms pilots log 17"],
    )
    line.add_argument("id", type=int, metavar="ID", help="its PilotID in `pilots`")
    line.add_json()
    args = line.parse()
    with connect() as client:
        record = client.session.call("getPilotLog", id=args.id)
    if args.json:
        print_json(record)
    else:
        print_verbatim(record["Text"].encode())
    return OK


def pilots_files(line: CommandLine) -> int:
    line.explain(
        "For operators and agents. The collaboration's set comes first, as it does in a pilot.",
        examples=["dirac-wms pilots files --site north"],
    )
    line.add_argument("--site", default="", help="only the sets that this site's pilots get")
    line.add_json()
    args = line.parse()
    with connect() as client:
        sets = client.session.call("listPilotFiles", site=args.site)
    if args.json:
        print_json(sets)
        return OK
    rows = []
    for each in sets:
        owner = each["Site"] or "(collaboration)"
        rows.append((owner, "manifest", "", "", each["SHA256"]))
        rows += [(owner, file["Kind"], file["Name"], file["Size"], file["SHA256"]) for file in each["Files"]]
        rows += [
            (owner, "attribute", name, "", json.dumps(value)) for name, value in each["Attributes"].items()
        ]
        rows += [(owner, "expression", name, "", text) for name, text in each["Expressions"].items()]
    show_table(("Set", "Kind", "Name", "Size", "SHA-256 or value"), rows)
    return OK


def pilots_publish(line: CommandLine) -> int:
    line.explain(
        "Operators publish the collaboration's set, and a site's agent token may publish that site's.\n"
        "Pilots that are submitted afterwards get it. Anyone can fetch the files, so put no secret in them.",
        examples=["dirac-wms pilots publish files.yaml", "dirac-wms pilots publish checks/ --site north"],
    )
    line.add_argument("path", nargs="?", type=Path, metavar="PATH", help="a YAML description, or a folder")
    line.add_argument("--site", default="", help="this site's set (default: the collaboration's)")
    line.add_argument("--remove", action="store_true", help="remove the set, in place of PATH")
    line.add_json()
    args = line.parse()
    if args.remove == (args.path is not None):
        line.error("give either PATH or --remove")
    from dirac_wms.client.pilot_files import FileSet

    files = FileSet() if args.remove else FileSet.read(args.path)
    with connect() as client:
        sha256 = files.publish(lambda name, params: client.session.call(name, **params), args.site)
    whose = f"The set of the site {args.site}" if args.site else "The collaboration's set"
    if args.json:
        print_json({"Site": args.site, "SHA256": sha256})
    elif args.remove:
        print(printable(f"{whose} is removed"))
    else:
        print(printable(f"{whose} has {plural(len(files.contents), 'file')}, and the manifest {sha256}"))
    return OK
