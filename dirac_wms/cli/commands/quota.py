"""How much of the sandbox store each user takes."""

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.tables import show_table
from dirac_wms.cli.display.text import print_json
from dirac_wms.cli.exit_codes import OK
from dirac_wms.core.limits import MB


def quota(line: CommandLine) -> int:
    line.explain(
        "Equal files count once. An operator sees every user's. `delete --sandboxes` frees room.",
        examples=["dirac-wms quota", "dirac-wms quota --jobs", "dirac-wms quota --owner ana"],
    )
    line.add_argument("--owner", default="", metavar="O", help="only this user's")
    line.add_argument("--jobs", action="store_true", help="list the jobs that take most")
    line.add_json()
    args = line.parse()
    with connect() as client:
        found = client.largest_jobs(args.owner) if args.jobs else client.quotas(args.owner)
    if args.json:
        print_json(found)
    elif args.jobs:
        rows = ([j["JobID"], j["JobName"], j["Status"], _size(j["Bytes"])] for j in found)
        show_table(("JobID", "JobName", "Status", "Used"), rows)
    else:
        rows = ([q["Owner"], q["Files"], _size(q["Bytes"]), _size(q["QuotaBytes"])] for q in found)
        show_table(("Owner", "Files", "Used", "Quota"), rows)
    return OK


def _size(size: int | None) -> str:
    return "none" if size is None else f"{size / MB:,.1f} MB"
