"""Commands that steer running payloads."""

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.commands.changes import change, parse
from dirac_wms.client import live


def suspend(line: CommandLine) -> int:
    line.explain(
        "Every process of the payload is stopped. Its wall time goes on counting.\n"
        "On a parent it covers the subjobs that are running now.",
        examples=["dirac-wms suspend 11", "dirac-wms suspend -g calibration"],
    )
    return change(parse(line), "Suspended", live.suspend)


def resume(line: CommandLine) -> int:
    line.explain(examples=["dirac-wms resume 11"])
    return change(parse(line), "Resumed", live.resume)
