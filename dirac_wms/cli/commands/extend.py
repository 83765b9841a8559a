"""Adds events to a sample."""

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.text import print_json
from dirac_wms.cli.exit_codes import OK


def extend(line: CommandLine) -> int:
    line.explain(
        "Submits the job's JDL and sandbox again, for the events that follow the sample's last,\n"
        "and prints the new id. That job's merged output is the whole sample.",
        examples=[
            "dirac-wms extend 11 --events 500000",
            "dirac-wms extend 11 --events 1000 --request-id more",
        ],
    )
    line.add_argument("id", metavar="ID", help="a split by events, or an earlier extension of it")
    line.add_argument("--events", type=int, required=True, metavar="N", help="how many more")
    line.add_argument(
        "--request-id", default="", metavar="ID", help="with the same ID, a repeat gives the same job"
    )
    line.add_json()
    args = line.parse()
    with connect() as client:
        job = client.extend(args.id, args.events, request_id=args.request_id)
    if args.json:
        print_json(job)
    else:
        print(f"JobID = {job['JobID']}")
    return OK
