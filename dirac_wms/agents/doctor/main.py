"""Takes each CE through the steps."""

import contextlib
from collections.abc import Callable, Sequence

from dirac_wms.agents.doctor.batch import BatchCheckup
from dirac_wms.agents.doctor.checkup import Checkup, Visit
from dirac_wms.agents.doctor.findings import Fault, Finding
from dirac_wms.agents.doctor.local import LocalCheckup
from dirac_wms.agents.doctor.patience import Interrupted
from dirac_wms.agents.settings import CeSettings


def examine(
    ces: Sequence[CeSettings], visit: Visit, steps: Sequence[str], report: Callable[[Finding], object]
) -> None:
    """`steps` name methods of Checkup. A fault ends its CE's run, and an interruption ends them all."""
    # All are made first, so that a wrong setting is refused before anything is submitted.
    checkups = [(LocalCheckup if ce.type == "local" else BatchCheckup)(ce, visit) for ce in ces]
    with contextlib.suppress(Interrupted):
        for checkup in checkups:
            with checkup.cleanup:
                for step in steps:
                    if visit.interrupted():
                        return
                    report(finding := _take(checkup, step))
                    if not finding["OK"]:
                        break


def _take(checkup: Checkup, step: str) -> Finding:
    name = checkup.settings.name
    try:
        message, text = getattr(checkup, step)()
    except Fault as fault:
        return Finding(
            CE=name, Step=step, OK=False, Message=fault.message, Advice=fault.advice, Text=fault.text
        )
    return Finding(CE=name, Step=step, OK=True, Message=message, Advice="", Text=text)
