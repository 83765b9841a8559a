"""The `custom` adapter's description of a batch system. docs/sites/batch/custom.md explains each."""

import re
import string
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated

import msgspec
from msgspec import Meta

from dirac_wms.core.settings import unknown_name

_SITE = ("queue", "account")
_JOB = (
    *_SITE,
    *("name", "script", "log", "workdir"),
    *("cores", "parallel_cores", "memory_mb", "memory_per_core_mb", "disk_mb", "gpus"),
    *("seconds", "minutes", "walltime", "cpu_units", "nodes", "node_groups"),
)
_GROUP = ("nodes", "processes", "cores", "selector", "memory_mb", "gpus")
_STATUS_GROUPS = ("id", "name", "state", "exit_code", "reason")


class Options(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    submit: list[str] = []
    submit_pattern: str = ""
    prefix: str = "#"
    templates: list[str] = []
    last_directive: str = ""
    node_group: list[str] = []
    node_group_separator: str = "+"
    max_node_groups: Annotated[int, Meta(ge=1, le=100)] = 16
    units_per_second: Annotated[float, Meta(gt=0, le=1_000_000)] = 1

    status: list[str] = []
    status_pattern: str = ""
    queued_states: list[str] = []
    running_states: list[str] = []
    exited_states: list[str] = []
    ended_states: list[str] = []
    no_jobs_pattern: str = ""
    failure_pattern: str = ""

    cancel: list[str] = []
    gone_pattern: str = ""

    queued: list[str] = []
    queued_pattern: str = ""
    cpus: list[str] = []
    cpus_pattern: str = ""

    def __post_init__(self) -> None:
        for name in ("submit", "status", "status_pattern", "cancel"):
            if not getattr(self, name):
                raise ValueError(f"options.{name} is needed")
        self._check_commands()
        self._check_directives()
        states = [*self.queued_states, *self.running_states, *self.exited_states, *self.ended_states]
        self._check_patterns(has_states=bool(states))
        if twice := sorted({state for state in states if states.count(state) > 1}):
            raise ValueError(f"the state {twice[0]!r} is listed twice")

    def job_placeholders(self) -> set[str]:
        """Those through which a job's needs reach the system."""
        return placeholders([*self.submit, *self.templates, *self.node_group])

    def _check_commands(self) -> None:
        listing = (*_SITE, "users")
        allowed = {"submit": _JOB, "status": listing, "cancel": ("ids",), "queued": listing, "cpus": listing}
        for name, known in allowed.items():
            words = getattr(self, name)
            if words and not re.fullmatch(r"[^\s{}]+", words[0]):
                raise ValueError(f"options.{name} must be a list of words that starts with a program")
            _check_placeholders(name, words, known)
        if "{ids}" not in self.cancel:
            raise ValueError("options.cancel needs {ids} as a word of its own")

    def _check_directives(self) -> None:
        if not self.prefix.startswith("#"):
            raise ValueError("options.prefix must start with #, or the shell would run the directives")
        if not (self.prefix + self.last_directive + self.node_group_separator).isprintable():
            raise ValueError("options.prefix, last_directive and node_group_separator must be one line each")
        _check_placeholders("templates", self.templates, _JOB)
        _check_placeholders("node_group", self.node_group, _GROUP)
        used = placeholders([*self.submit, *self.templates])
        if "name" not in used:
            raise ValueError("options.templates or submit needs {name}, by which a job is found again")
        if bool(self.node_group) != ("node_groups" in used):
            raise ValueError("options.node_group and the placeholder {node_groups} need each other")

    def _check_patterns(self, has_states: bool) -> None:
        if self.submit_pattern:
            _check_pattern("submit_pattern", self.submit_pattern, ["id"], ["id"])
        needed = ["id", "name"] if self.submit_pattern else ["name"]
        needed += ["state"] if has_states else []
        _check_pattern("status_pattern", self.status_pattern, needed, _STATUS_GROUPS)
        for name in ("no_jobs_pattern", "failure_pattern", "gone_pattern"):
            _check_pattern(name, getattr(self, name), [], [])
        for name in ("queued", "cpus"):
            pattern = getattr(self, f"{name}_pattern")
            _check_pattern(f"{name}_pattern", pattern, [], ["count"])
            # Alone, queued_pattern is applied to the status listing.
            if bool(pattern) != bool(getattr(self, name)) and not (pattern and name == "queued"):
                raise ValueError(f"options.{name} and {name}_pattern need each other")


def placeholders(templates: Iterable[str]) -> set[str]:
    parse = string.Formatter().parse
    return {name for template in templates for _, name, _, _ in parse(template) if name is not None}


def fill(template: str, values: Mapping[str, object]) -> str | None:
    """None if it has a placeholder whose value is empty or 0."""
    return template.format_map(values) if all(values[name] for name in placeholders([template])) else None


def _check_placeholders(option: str, templates: Iterable[str], known: Collection[str]) -> None:
    for template in templates:
        where = f"options.{option}: {template[:100]!r}"
        if not template.isprintable():
            raise ValueError(f"{where} must be one line of text")
        try:
            fields = list(string.Formatter().parse(template))
        except ValueError:
            raise ValueError(f"{where} has an unmatched brace; write a literal one twice") from None
        for _, name, layout, conversion in fields:
            if name is not None and name not in known:
                raise ValueError(f"{where} has an {unknown_name('placeholder', name, known)}")
            if layout or conversion:
                raise ValueError(f"{where}: a placeholder is only a name in braces")


def _check_pattern(option: str, pattern: str, needed: Iterable[str], known: Collection[str]) -> None:
    try:
        compiled = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"options.{option} is not a regular expression: {error}") from None
    for name in compiled.groupindex:
        if name not in known:
            raise ValueError(f"options.{option} has an {unknown_name('group', name, known)}")
    for name in needed:
        if name not in compiled.groupindex:
            raise ValueError(f"options.{option} needs a group (?P<{name}>...)")
    if pattern and compiled.search(""):
        raise ValueError(f"options.{option} matches empty text, and so would match any reply")
