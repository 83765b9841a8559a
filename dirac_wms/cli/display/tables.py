"""Shows job records and tables."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence

from dirac_wms.cli.display.text import is_terminal, plural, print_json, printable
from dirac_wms.client import JobRecord
from dirac_wms.client.failures import failure_lines as failure_lines
from dirac_wms.core.text import files_by_state, last_checkpoint, straggling
from dirac_wms.core.text import time_left as time_left

# Furthest along first, which is the order of a parent's percentages.
STATE_COLOURS = {
    "Outputready": "green",
    "Failed": "red",
    "Killed": "red",
    "Done": "cyan",
    "Running": "cyan",
    "Suspended": "yellow",
    "Queued": "",
    "Rescheduled": "yellow",
    "Held": "yellow",
    "Waiting": "",
    "Ready": "",
}
_ANSI = {"red": 31, "green": 32, "yellow": 33, "cyan": 36}
# Laying out a table takes about a millisecond a row, and nobody reads one this long on a screen.
_TABLE_ROWS = 2000


def percentages(counts: Mapping[str, int]) -> str:
    """Such as `23% Outputready, 2% Running`. Rounding never makes some jobs look like none or all."""
    total = sum(counts.values())
    parts = []
    for state in dict.fromkeys([*STATE_COLOURS, *counts]):
        if jobs := counts.get(state):
            share = 100 if jobs == total else min(99, round(100 * jobs / total))
            parts.append(f"{share or '<1'}% {printable(state)}")
    return ", ".join(parts)


def straggler_lines(job: JobRecord) -> list[str]:
    """A parent's subjobs that run far longer than their siblings."""
    if not (found := job.get("Stragglers")):
        return []
    lines = [f"Straggler: subjob {each['JobID']} {straggling(each)}" for each in found["Worst"]]
    if others := found["Count"] - len(lines):
        lines.append(f"{'At least ' if found.get('AtLeast') else ''}{plural(others, 'more straggler')}")
    return lines


def version_lines(job: JobRecord) -> list[str]:
    """Which versions of its program are in use, and how to add one."""
    lines = []
    if "Version" in job:
        results = (f"{count:,} by version {printable(n)}" for n, count in job.get("Versions", {}).items())
        made = f"; results so far: {', '.join(results)}" if job.get("Versions") else ""
        lines.append(f"It has version {job['Version']} of its program{made}")
    if job.get("FailureCauses"):
        lines.append(
            f"If the fault is in the program: dirac-wms mend {job['JobID']} FILE.jdl --failed, or --all"
        )
    return lines


def expiry_lines(job: JobRecord) -> list[str]:
    def moment(text: str) -> str:
        return f"{printable(text[:16]).replace('T', ' ')} UTC"

    if "OutputExpires" in job:
        return [f"Its output has been fetched, and is kept until {moment(job['OutputExpires'])}"]
    if "SubjobOutputExpires" in job:
        return [
            f"Output that has been fetched from its subjobs goes from {moment(job['SubjobOutputExpires'])} on"
        ]
    return ["Its output is no longer kept"] if job.get("OutputDeleted") else []


def status_line(job: JobRecord, colour: bool = False) -> str:
    state = printable(job["Status"])
    if colour and STATE_COLOURS.get(state):
        state = f"\x1b[{_ANSI[STATE_COLOURS[state]]}m{state}\x1b[0m"
    line = (
        f"JobID={job['JobID']} Status={state}; "
        f"MinorStatus={printable(job['MinorStatus'])}; Site={printable(job['Site'])};"
    )
    return f"{line} {percentages(job.get('Subjobs', {}))}".rstrip()


def show_jobs(jobs: Sequence[JobRecord], as_json: bool, details: bool = False) -> None:
    """With `details`, indented lines say how a parent is getting on, and when output will go."""
    if as_json:
        print_json(jobs)
        return
    colour = is_terminal(sys.stdout) and not os.environ.get("NO_COLOR")
    for job in jobs:
        print(status_line(job, colour))
        if details:
            seconds = job.get("SecondsLeft")
            pace = [] if seconds is None else [time_left(seconds).capitalize()]
            saved = [last_checkpoint(job["Checkpoint"])] if "Checkpoint" in job else []
            sizing = (
                [printable(found)] if "Subjobs" in job and (found := job.get("ApplicationStatus")) else []
            )
            files = [files_by_state(job["Files"])] if "Files" in job else []
            for line in (
                *files,
                *sizing,
                *pace,
                *straggler_lines(job),
                *failure_lines(job),
                *version_lines(job),
                *saved,
                *expiry_lines(job),
            ):
                print(f"  {line}")


def show_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Off a terminal: a line of headings, then a line for each row, with tabs between the values."""
    cells = [[printable(value) for value in row] for row in rows]
    if is_terminal(sys.stdout) and len(cells) <= _TABLE_ROWS:
        from dirac_wms.cli.display.terminal import draw_table

        draw_table(columns, cells, STATE_COLOURS)
        return
    for line in (columns, *cells):
        print("\t".join(line))
