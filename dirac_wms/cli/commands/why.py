"""Says what keeps a job from running."""

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.progress import connect
from dirac_wms.cli.display.text import print_json, printable
from dirac_wms.cli.exit_codes import OK
from dirac_wms.cli.values import job_ids
from dirac_wms.client.why import cause_lines, why_file, why_job


def why(line: CommandLine) -> int:
    line.explain(
        "It gives each site's verdict, the place in line and the smallest change that would\n"
        "help. A parent's subjobs are grouped by cause. A file is only read, not submitted.",
        examples=["dirac-wms why 11", "dirac-wms why 11 --all", "dirac-wms why job.jdl"],
    )
    line.add_argument("what", metavar="ID|FILE", help="a job's id, or a JDL file")
    line.add_argument("--all", action="store_true", help="a line for every CE, however many there are")
    line.add_jdl_options()
    line.add_json()
    args = line.parse()
    job_id = int(job_ids(args.what)[0]) if args.what.isascii() and args.what.isdigit() else 0
    with connect() as client:
        session = client.session
        found = why_job(session, job_id) if job_id else why_file(session, args.what, args.arg, args.dialect)
    if args.json:
        print_json(found)
        return OK
    print(
        f"Job {job_id} is {found['Status']}." if job_id else printable(f"If {args.what} were submitted now:")
    )
    for text in cause_lines(found, job_id, args.all):
        print(text)
    return OK
