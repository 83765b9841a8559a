"""Any batch system that has commands to submit, list and cancel, described by settings alone."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from dirac_wms.agents.batch.base import NEW_NAME, SCRIPT_NAME, BatchJob, JobRef, State, Status
from dirac_wms.agents.batch.command_line import Command, hours_minutes_seconds
from dirac_wms.agents.batch.custom.options import Options, fill, placeholders
from dirac_wms.agents.batch.errors import BatchError, Rejected
from dirac_wms.agents.batch.fixed_requests import NO_REQUEST, bounded
from dirac_wms.agents.batch.runner import Result
from dirac_wms.agents.batch.spooling import PLAIN_WORD, SYSTEM_LOG_NAME, SpoolingSystem, raise_if_reply_lost
from dirac_wms.agents.settings import CeSettings

# Stands for the id of a job that is known by its name, until `submit` puts that in its place.
_ACCEPTED = "accepted"
_TEXT_LISTS = ("templates", "node_group")
_OUR_JOB = re.compile(rf"^.*\b{NEW_NAME}\b.*", re.MULTILINE)


class System(SpoolingSystem[Options]):
    """Every value that fills a placeholder is a plain word, so even a template for `sh -c` is safe."""

    options_type = Options
    may_be_empty = ("node_group_separator",)

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(settings)
        options = self.options
        for key, value in settings.options.items():
            # The settings' reader would split it at each comma.
            if isinstance(value, str) and "," in value and key.lower().replace("-", "_") in _TEXT_LISTS:
                raise self.wrong(f"options.{key} must be a list, with each item in quotes")
        self.prefix = options.prefix
        self.max_node_groups = options.max_node_groups if options.node_group else 0
        self._states = {
            **dict.fromkeys(options.queued_states, State.QUEUED),
            **dict.fromkeys(options.running_states, State.RUNNING),
            **dict.fromkeys(options.exited_states + options.ended_states, State.ENDED),
        }
        self.check_selectors(r"\w[\w.:=,+-]*", "model=skylake")
        self._used = options.job_placeholders()
        needs = {"queue": "queue", "account": "account", "gpus": "gpus", "node_types": "selector"}
        for setting, name in needs.items():
            if getattr(settings, setting) and name not in self._used:
                raise self.wrong(f"{setting} is set, but no template in options passes {{{name}}} on")
        if not {"memory_mb", "memory_per_core_mb"} & self._used:
            self.settings = bounded(settings, memory_mb=NO_REQUEST)

    def directives(self, job: BatchJob) -> list[str]:
        values = self._job_values(job)
        ours = (fill(template, values) for template in self.options.templates)
        return list(filter(None, [*ours, *self.settings.directives, self.options.last_directive]))

    def submit_command(self, job: BatchJob) -> Command:
        stdin = "" if "script" in placeholders(self.options.submit) else self.script(job)
        return Command(_words(self.options.submit, self._job_values(job)), stdin)

    def parse_submit(self, result: Result) -> str | None:
        pattern = self.options.submit_pattern
        if not pattern and not result.code and not _says(self.options.failure_pattern, result):
            return _ACCEPTED
        if pattern:
            ids = {found["id"] or "" for found in re.finditer(pattern, _both(result), re.MULTILINE)}
            # If a banner matches too, the job is better found by its name.
            if len(ids) == 1 and PLAIN_WORD.fullmatch(batch_id := ids.pop()):
                return batch_id
        raise_if_reply_lost(result)
        return None

    def submit(self, job: BatchJob) -> str:
        batch_id = super().submit(job)
        return batch_id if self.options.submit_pattern else job.name

    def status_commands(self, jobs: Sequence[JobRef]) -> list[Command]:
        return [Command(self._listing(self.options.status, self.owners(jobs)))]

    def parse_status(self, result: Result) -> Iterable[Status]:
        rows = re.finditer(self.options.status_pattern, self._answer(result), re.MULTILINE)
        listed = [self._status(row.groupdict("")) for row in rows]
        # A wrong pattern would otherwise have every job vanish.
        if not listed and (line := _OUR_JOB.search(result.stdout)):
            raise BatchError(f"options.status_pattern matches no line, not even {line[0][:200]!r}")
        return listed

    def cancel_command(self, ids: Sequence[str]) -> Command:
        expanded = (
            ids if word == "{ids}" else [word.format(ids=",".join(ids))] for word in self.options.cancel
        )
        return Command([word for words in expanded for word in words])

    def is_harmless(self, complaint: str) -> bool:
        return bool(self.options.gone_pattern and re.search(self.options.gone_pattern, complaint))

    def count_listed(self, result: Result) -> int | None:
        return None if self.options.queued else self._waiting(result)

    def count_queued(self) -> int:
        if self.options.queued:
            return self._count(self.options.queued, self.options.queued_pattern)
        return self._waiting(self.runner.run(self._listing(self.options.status, [self.runner.user()])))

    def count_cpus(self) -> int:
        return self._count(self.options.cpus, self.options.cpus_pattern) if self.options.cpus else 0

    def _job_values(self, job: BatchJob) -> dict[str, object]:
        workdir = self.workdir(job)
        if "workdir" in self._used and not PLAIN_WORD.fullmatch(workdir):
            raise Rejected(f"{{workdir}} can't be {workdir!r}: set work_folder to a path with plain names")
        if len(job.node_groups) > self.max_node_groups:
            raise Rejected(f"CE {self.settings.name} takes at most {self.max_node_groups} groups of nodes")
        fewest = min((group["processes"] for group in job.node_groups), default=job.cores)
        return {
            "queue": self.settings.queue,
            "account": self.settings.account,
            "name": job.name,
            "script": SCRIPT_NAME,
            "log": SYSTEM_LOG_NAME,
            "workdir": workdir,
            "cores": job.cores,
            "parallel_cores": job.cores if job.cores > 1 else 0,
            "memory_mb": job.memory_mb,
            "memory_per_core_mb": math.ceil(job.memory_mb / fewest),
            "disk_mb": job.disk_mb,
            "gpus": job.gpus,
            "seconds": job.seconds,
            "minutes": math.ceil(job.seconds / 60),
            "cpu_units": math.ceil(job.seconds * self.options.units_per_second),
            "walltime": hours_minutes_seconds(job.seconds) if job.seconds else "",
            "nodes": sum(group["nodes"] for group in job.node_groups) or 1,
            "node_groups": self._node_groups(job),
        }

    def _node_groups(self, job: BatchJob) -> str:
        groups = []
        for group in job.node_groups or ({"type": "", "nodes": 1, "processes": job.cores},):
            values = {
                **group,
                "cores": group["nodes"] * group["processes"],
                "selector": self.selector(group),
                "memory_mb": job.memory_mb,
                "gpus": job.gpus,
            }
            groups.append("".join(fill(part, values) or "" for part in self.options.node_group))
        return self.options.node_group_separator.join(groups)

    def _listing(self, command: Sequence[str], users: Sequence[str]) -> list[str]:
        values = {"queue": self.settings.queue, "account": self.settings.account, "users": ",".join(users)}
        return _words(command, values)

    def _answer(self, result: Result) -> str:
        """The output of a listing that can be believed."""
        options = self.options
        if _says(options.failure_pattern, result) or (
            result.code and not _says(options.no_jobs_pattern, result)
        ):
            raise BatchError(result.complaint)
        return result.stdout

    def _count(self, command: Sequence[str], pattern: str) -> int:
        answer = self._answer(self.runner.run(self._listing(command, [self.runner.user()])))
        return _total(pattern, answer)

    def _waiting(self, listing: Result) -> int:
        if self.options.queued_pattern:
            return _total(self.options.queued_pattern, self._answer(listing))
        return sum(each.state is State.QUEUED for each in self.parse_status(listing))

    def _status(self, row: Mapping[str, str]) -> Status:
        name, word, code = row["name"].strip(), row.get("state", "").strip(), row.get("exit_code", "").strip()
        state = self._states.get(word, State.UNKNOWN)
        return Status(
            state,
            row["id"].strip() if self.options.submit_pattern else name,
            name,
            row.get("reason", "").strip() or word,
            int(code) if word in self.options.exited_states and code.isdecimal() else None,
        )


def _words(templates: Sequence[str], values: Mapping[str, object]) -> list[str]:
    """A word with no value is left out, and so is the option before it."""
    words: list[str] = []
    before = ""
    for template in templates:
        if (word := fill(template, values)) is not None:
            words.append(word)
        elif re.fullmatch(r"-[\w-]+", before) and not template.startswith("-"):
            words.pop()
        before = template
    return words


def _total(pattern: str, answer: str) -> int:
    counts = (found.groupdict("").get("count", "1") for found in re.finditer(pattern, answer, re.MULTILINE))
    return sum(int(count) for count in counts if count.isdecimal())


def _both(result: Result) -> str:
    return f"{result.stdout}\n{result.stderr}"


def _says(pattern: str, result: Result) -> bool:
    return bool(pattern and re.search(pattern, _both(result), re.MULTILINE))
