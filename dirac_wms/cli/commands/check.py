"""Validates a JDL file with no server."""

import json

from dirac_wms import jdl
from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.display.text import note, plural, print_json, printable, warn
from dirac_wms.cli.exit_codes import OK
from dirac_wms.client.transfer.inputs import Inputs
from dirac_wms.client.transfer.submission import Draft, input_refusals


def check(line: CommandLine) -> int:
    line.explain(
        "It shows the first and the last job after expansion, and says what `submit`\n"
        "would refuse, such as a missing input file. It fails only if it can't read the JDL.",
        examples=["dirac-wms check job.jdl", "dirac-wms check scan.jdl --dialect glite --json"],
    )
    line.add_argument("file", metavar="FILE", help="a JDL file")
    line.add_jdl_options()
    line.add_json()
    args = line.parse()
    description = jdl.load(args.file, args.dialect, args.arg)
    warnings, draft = description.warnings, Draft(description, args.file)
    inputs = Inputs(*draft)
    refusals = [*description.refusals, *input_refusals(draft, inputs)]
    count = description.count
    first, last = description.attributes(0), description.attributes((count or 1) - 1)
    for warning in warnings:
        warn(warning)
    for refusal in refusals:
        note(f"submit would refuse: {refusal}")
    if args.json:
        print_json(
            {
                "dialect": description.dialect,
                "jobs": count,
                "first": first,
                "last": last,
                "warnings": [*warnings, *inputs.missing],
                "refusals": refusals,
            }
        )
        return OK
    jobs = "a number of jobs that isn't known yet" if count is None else plural(count, "job")
    print(printable(f"{args.file}: {jobs}, in the {description.dialect} dialect"))
    if description.is_measured and count is None:
        print("It has neither CPUPerEvent nor EventsPerJob, so a few small subjobs will size the rest.")
    shown = {"First job:": first, "Last job:": last} if (count or 1) > 1 else {"Attributes:": first}
    for title, attributes in shown.items():
        print(title)
        for name, value in attributes.items():
            print(printable(f"  {name} = {json.dumps(value, ensure_ascii=False)}"))
    return OK
