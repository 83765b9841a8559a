"""Gives a job a mended program."""

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.text import complain, print_json, printable
from dirac_wms.cli.exit_codes import OK, REFUSED
from dirac_wms.cli.values import one_id


def mend(line: CommandLine) -> int:
    line.explain(
        "FILE and its input files become the job's next version, under the same id. Its\n"
        "program and resources may differ, but not its split, inputs or output names.",
        examples=["dirac-wms mend 11 scan.jdl --failed", "dirac-wms mend 11 scan.jdl --all"],
    )
    line.add_argument("id", type=one_id, metavar="ID", help="a campaign's or a plain job's id")
    line.add_argument("file", metavar="FILE", help="the whole JDL, mended")
    scope = line.add_mutually_exclusive_group(required=True)
    for name, meaning in (
        ("failed", "keep the results, and use it for the subjobs that have none"),
        ("all", "take back the results too, and redo all that was made from them"),
    ):
        scope.add_argument(f"--{name}", dest="scope", action="store_const", const=name, help=meaning)
    line.add_argument(
        "--request-id", default="", metavar="ID", help="with the same ID, a repeat changes nothing"
    )
    line.add_jdl_options()
    line.add_json()
    args = line.parse()
    with connect() as client:
        mended = client.mend(
            args.id, args.file, args.scope, request_id=args.request_id, args=args.arg, dialect=args.dialect
        )
    if args.json:
        print_json(mended)
    else:
        changed = f", which changes {printable(', '.join(mended['Changed']))}" if mended["Changed"] else ""
        print(f"Job {mended['JobID']} has version {mended['Version']}{changed}")
    for each in mended["NotRedone"]:
        complain(
            f"the later stage {each['JobID']} can't run again, and its files are outdated: {each['Reason']}"
        )
    return REFUSED if mended["NotRedone"] else OK
