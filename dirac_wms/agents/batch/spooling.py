"""The common part of systems that read directives from a script and hold its output back until it ends."""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence

from dirac_wms.agents.batch.base import LOG_BYTES, LOG_NAME, BatchJob, JobRef, OptionsT, State
from dirac_wms.agents.batch.command_line import CommandLineSystem
from dirac_wms.agents.batch.errors import BatchError, Uncertain
from dirac_wms.agents.batch.runner import Result
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput

# What the system itself says of a job. Directives name it relative to the working directory, because
# each system has its own rules for the odd characters that a full path may hold.
SYSTEM_LOG_NAME = "system.log"
# Means the same to a shell and to every system's directives, and is never an option.
PLAIN_WORD = re.compile(r"[\w/][\w./@:+-]*", re.ASCII)
_LOST_REPLY = re.compile(r"end of file|premature end|timed? ?out|connection reset", re.IGNORECASE)


class SpoolingSystem(CommandLineSystem[OptionsT]):
    """The script writes its own log, so that it can be read while the job runs."""

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(settings)
        for name, value in (("queue", settings.queue), ("account", settings.account)):
            if value and not PLAIN_WORD.fullmatch(value.removeprefix("@")):
                raise self.wrong(f"{name} {value[:100]!r} must be one word of letters, digits and ./@:+-_")
        for directive in settings.directives:
            if directive.rstrip().endswith("\\"):
                raise self.wrong(f"the directive {directive[:100]!r} would continue on the next line")
            if directive.lstrip().startswith("#"):
                raise self.wrong(f"write the directive {directive[:100]!r} without its prefix")

    def wrong(self, message: str) -> BadInput:
        return BadInput(f"CE {self.settings.name}: {message}")

    def check_selectors(self, pattern: str, example: str) -> None:
        for name, node_type in self.settings.node_types.items():
            if not re.fullmatch(pattern, selector := node_type.selector or name, re.ASCII):
                raise self.wrong(
                    f"node type {name!r} needs a selector like {example}, not {selector[:100]!r}"
                )

    def prologue(self, job: BatchJob) -> list[str]:
        return [*map(self._hidden, super().prologue(job)), f"exec >>{LOG_NAME} 2>&1"]

    def program(self, job: BatchJob) -> str:
        return self._hidden(super().program(job))

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        while jobs:
            try:
                return super().cancel(jobs)
            except Uncertain:
                raise
            except BatchError:
                # Not every complaint about a job that is gone is known, and Slurm's qdel makes none.
                if len(alive := self._not_gone(jobs)) == len(jobs):
                    raise
                jobs = alive
        return None

    def fetch_log(self, job: JobRef) -> str:
        path = f"{self.workdir(job)}/{SYSTEM_LOG_NAME}"
        theirs = self.runner.read(path, -LOG_BYTES, LOG_BYTES, job.unix_account) or b""
        return (theirs + super().fetch_log(job).encode())[-LOG_BYTES:].decode(errors="replace")

    def _not_gone(self, jobs: Sequence[JobRef]) -> Sequence[JobRef]:
        try:
            found = zip(jobs, self.status(jobs), strict=True)
        except BatchError:
            return jobs
        return [job for job, status in found if status.state not in (State.ENDED, State.MISSING)]

    def _hidden(self, commands: str) -> str:
        """The same commands with no line like a directive, since some systems look through a whole script."""
        mark = r"\s*".join(map(re.escape, self.prefix.split()))
        if not re.search(rf"^\s*{mark}", commands, re.MULTILINE | re.IGNORECASE):
            return commands
        return "eval " + shlex.quote(commands).replace("\n", "\n''") + "\n"


def overridden(ours: Iterable[str], theirs: Sequence[str], keys: Callable[[str], set[str]]) -> list[str]:
    """Ours that the site doesn't set, then the site's. Systems differ on which of two directives counts."""
    taken = {key for directive in theirs for key in keys(directive)}
    return [*(directive for directive in ours if not keys(directive) & taken), *theirs]


def chosen_queue(settings: CeSettings) -> str:
    """The `queue`, unless a `-q` in the directives replaces it."""
    found = re.findall(r"""(?:^|\s)-q\s*("[^"]*"|'[^']*'|\S+)""", " ".join(settings.directives))
    return str(found[-1]).strip("\"'") if found else settings.queue


def raise_if_reply_lost(result: Result) -> None:
    """The server may have taken the job before the connection broke."""
    if _LOST_REPLY.search(result.complaint):
        raise Uncertain(result.complaint)
