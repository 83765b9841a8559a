"""A dry run of an agent's settings."""

import contextlib
import os
import signal
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.commands.daemons import add_trust, agent_settings, state_home
from dirac_wms.cli.display.text import note, print_json, printable
from dirac_wms.cli.exit_codes import JOB_FAILED, OK, after_signal
from dirac_wms.cli.values import count, duration_seconds
from dirac_wms.client.credentials import find_endpoint

if TYPE_CHECKING:
    from dirac_wms.agents.doctor.findings import Finding

_STEPS = ("auth", "account", "staging", "script", "submit", "pilot")


def doctor(line: CommandLine) -> int:
    line.explain(
        "It takes the agent's settings, and tries each CE as far as one real pilot that\n"
        "calls the server and takes no job. It names the step that fails and what to try,\n"
        "and then exits with 1. An agent may be running meanwhile.",
        examples=[
            "dirac-wms doctor --site north --ce slurm",
            "dirac-wms doctor --config agent.yaml --until script",
        ],
    )
    line.add_argument("--site", metavar="NAME", help="the site's name (default: this machine's)")
    line.add_argument("--ce", metavar="TYPE", help="the kind of CE (default: local, which is this machine)")
    line.add_argument("--slots", type=count, metavar="N", help="a pilot's cores")
    line.add_argument("--state", type=Path, metavar="DIR", help="the agent's state folder, as for `agent`")
    line.add_argument(
        "--until",
        choices=_STEPS,
        default=_STEPS[-1],
        metavar="MILESTONE",
        help=f"the last step: {', '.join(_STEPS)} (default: %(default)s)",
    )
    line.add_argument(
        "--timeout",
        type=duration_seconds,
        default=300,
        metavar="SECONDS",
        help="how long to wait for each batch job (default: %(default)s)",
    )
    add_trust(line)
    line.add_settings()
    line.add_json()
    args = line.parse()
    from dirac_wms.agents.doctor.checkup import Visit
    from dirac_wms.agents.doctor.main import examine
    from dirac_wms.agents.doctor.server import Server

    settings = agent_settings(args)
    server = Server(find_endpoint(), settings.site)
    state = args.state or state_home() / f"agent-{settings.site}"
    findings: list[Finding] = []

    def report(finding: "Finding") -> None:
        findings.append(finding)
        if not args.json:
            _show(finding)

    with _deferring_signals() as received:
        visit = Visit(server, state, args.timeout, lambda: bool(received), note)
        examine(settings.ces, visit, _STEPS[: _STEPS.index(args.until) + 1], report)
    if args.json:
        print_json(findings)
    if received:
        return after_signal(received[0])
    return OK if all(finding["OK"] for finding in findings) else JOB_FAILED


def _show(finding: "Finding") -> None:
    verdict = "ok" if finding["OK"] else "FAILED"
    lines = [f"{finding['CE']}: {finding['Step']:<8}{verdict:<7}{finding['Message']}"]
    if text := finding["Text"].rstrip():
        lines.append(textwrap.indent(text, "    "))
    if finding["Advice"]:
        lines.append(f"  What to try: {finding['Advice']}")
    print(printable("\n".join(lines), keep="\n\t"), flush=True)


@contextlib.contextmanager
def _deferring_signals() -> Iterator[list[int]]:
    """The first is only noted, so that it can't cut a submission or the cleaning short. The second acts."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    earlier = {n: handler for n in numbers if (handler := signal.getsignal(n)) is not signal.SIG_IGN}

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def defer(number: int, _: object) -> None:
        received.append(number)
        restore()
        # Unbuffered, because the signal may have come in the middle of a print.
        with contextlib.suppress(OSError):
            os.write(2, b"dirac-wms: interrupted, and cleaning up\n")

    for number in earlier:
        signal.signal(number, defer)
    try:
        yield received
    finally:
        restore()
