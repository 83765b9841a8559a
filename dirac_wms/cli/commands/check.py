"""Validates a JDL file with no server."""

import json

from dirac_wms import jdl
from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.exit_codes import OK
from dirac_wms.cli.text import plural, print_json, printable, warn
from dirac_wms.client.inputs import Inputs
from dirac_wms.core.errors import BadInput


def check(line: CommandLine) -> int:
    line.explain(
        "It shows the first and the last job after expansion. A missing input file is a\n"
        "warning here, and an error in `submit`.",
        examples=["dirac-wms check job.jdl", "dirac-wms check scan.jdl --dialect glite --json"],
    )
    line.add_argument("file", metavar="FILE", help="a JDL file")
    line.add_jdl_options()
    line.add_json()
    args = line.parse()
    description = jdl.load(args.file, args.dialect, args.arg)
    warnings = [*description.warnings, *_input_warnings(Inputs(description, args.file))]
    count = description.count
    first, last = description.attributes(0), description.attributes((count or 1) - 1)
    for warning in warnings:
        warn(warning)
    if args.json:
        print_json(
            {
                "dialect": description.dialect,
                "jobs": count,
                "first": first,
                "last": last,
                "warnings": warnings,
            }
        )
        return OK
    jobs = "a number of jobs that isn't known yet" if count is None else plural(count, "job")
    print(printable(f"{args.file}: {jobs}, in the {description.dialect} dialect"))
    shown = {"First job:": first, "Last job:": last} if (count or 1) > 1 else {"Attributes:": first}
    for title, attributes in shown.items():
        print(title)
        for name, value in attributes.items():
            print(printable(f"  {name} = {json.dumps(value, ensure_ascii=False)}"))
    return OK


def _input_warnings(inputs: Inputs) -> list[str]:
    try:
        inputs.check_names()
    except BadInput as error:
        return [*inputs.missing, error.message]
    return inputs.missing
