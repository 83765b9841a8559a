"""Turns a job template into JDL, and submits that."""

import re
import time
from typing import Any

from dirac_wms.client.jdl_writer import DIALECT, placeholder, write_jdl
from dirac_wms.client.transfer.submission import submit_text
from dirac_wms.core.errors import BadInput
from dirac_wms.core.limits import NAME_CHARACTERS
from dirac_wms.core.settings import unknown_name
from dirac_wms.drmaa import const, times
from dirac_wms.drmaa.errors import ConflictingAttributeValuesException
from dirac_wms.drmaa.link import Link
from dirac_wms.drmaa.paths import SEQUENCE, Paths
from dirac_wms.drmaa.submission import ATTRIBUTE, Submission
from dirac_wms.drmaa.template import Template
from dirac_wms.jdl.fields import Entries, setting
from dirac_wms.jdl.overlay import overlay, read_piece

_NAME = "job template"
_TRUST_SECONDS = 10.0
_MOST_REMEMBERED = 1000
# A server, an agent and a program are often started together.
_FIRST_SITE_SECONDS = 5.0
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# A login string holds a token, encoded.
_LOGIN = re.compile(r"\bwms1\.[\w-]{40}")
# One template is one job or one bulk, and the JobGroup is the session.
_RESERVED = re.compile(r"jobgroup|parameter.*|nodes|split.*|(files|bytes)perjob|merge.*", re.IGNORECASE)
# To a DRMAA program an exit code is a result, and a hard limit is hard.
_DEFAULTS = {"HoldOnFailures": False, "LimitGrowth": 1}


class Submitter:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._answers: dict[tuple[str, ...], tuple[float, Any]] = {}
        self._patience_seconds = _FIRST_SITE_SECONDS
        self._has_a_site = False

    def submit(self, template: Template, indexes: range | None) -> tuple[int, Submission]:
        """The id of the job or of the parent. What the server would refuse raises BadInput."""
        link = self._link
        paths, timing = Paths(template, indexes), _timing(template)
        pieces = [
            self._category(template.jobCategory),
            _piece(template.nativeSpecification, "nativeSpecification"),
        ]
        name, roots = self._file_system(paths, pieces)
        if roots is None and name is None and (template.workingDirectory or not self._has_a_site):
            cause = (
                "no site that could run this job shares its paths with this machine"
                if self._has_a_site
                else "no agent has registered yet to say which files it shares"
            )
            link.listener.warned(
                f"{cause}, so the job runs in a scratch folder and only its standard streams are transferred"
            )
        if template.email and not template.blockEmail:
            link.listener.warned("no mail is sent; Notify in the nativeSpecification takes a Jabber address")
        travelling = paths.transferred(roots)
        submission = Submission(
            (indexes.start, indexes.step, len(indexes)) if indexes else None,
            timing["NotBefore"] or 0,
            paths.label,
            travelling.get("o", ""),
            travelling.get("e", ""),
        )
        sequence = _sequence(indexes)
        own = {
            **paths.attributes(roots),
            "SharedFileSystem": name or None,
            "Arguments": template.args or None,
            "Environment": self._environment(template, _grid_engine_variables(paths, indexes, pieces)),
            "JobName": template.jobName[:NAME_CHARACTERS] or None,
            "JobGroup": link.group,
            "Notify": "" if template.blockEmail else None,
            **timing,
            **sequence,
            ATTRIBUTE: submission.signed(link.name),
        }
        first, last = (
            read_piece(write_jdl(values, sequence), _NAME)
            for values in (_DEFAULTS | paths.defaults(roots), own)
        )
        text, hold = (
            overlay([first, *pieces, last]),
            template.jobSubmissionState == const.SUBMISSION_STATE_HOLD,
        )
        with link.session() as session:
            job = submit_text(
                session, text, paths.first(paths.folder), name=_NAME, hold=hold, dialect=DIALECT
            )
        return job["JobID"], submission

    def _category(self, name: str) -> Entries:
        if not name:
            return {}
        known = self._ask("listJobCategories")
        if name not in known:
            raise BadInput(unknown_name("job category", name[:100], known))
        return _piece(known[name], f"the job category {name}")

    def _file_system(self, paths: Paths, pieces: list[Entries]) -> tuple[str | None, list[str] | None]:
        """Its name and folders. With no folders the files travel, and with no name nobody asked for that."""
        for piece in reversed(pieces):
            if "SharedFileSystem" in piece:
                name = setting(piece, "SharedFileSystem") or ""
                offered = (each for each in self._ask("listFileSystems") if each["Name"] == name)
                return name, next((each["Paths"] for each in offered), []) if name else None
        if not self._await_a_site():
            return None, None
        wishes = (
            {key: entry for key, entry in piece.items() if not key.endswith(("Path", "Directory"))}
            for piece in pieces
        )
        probe = overlay([*wishes, read_piece('Executable = "true";', _NAME)])
        system = paths.choose(self._ask("listFileSystems", jdl=probe))
        return (system["Name"], system["Paths"]) if system else (None, None)

    def _await_a_site(self) -> bool:
        """Only the first submission waits, but each asks until there is one."""
        deadline = time.monotonic() + self._patience_seconds
        while not self._has_a_site:
            if self._link.call("listSites"):
                self._has_a_site = True
            elif time.monotonic() < deadline:
                time.sleep(0.25)
            else:
                self._patience_seconds = 0
                return False
        return True

    def _ask(self, operation: str, **params: str) -> Any:
        key, now = (operation, *params.values()), time.monotonic()
        until, answer = self._answers.get(key, (now, None))
        if until <= now:
            answer = self._link.call(operation, **params)
            if len(self._answers) >= _MOST_REMEMBERED:
                self._answers = {}
            self._answers[key] = now + _TRUST_SECONDS, answer
        return answer

    def _environment(self, template: Template, own: dict[str, str]) -> dict[str, str]:
        """Programs often pass all of `os.environ`, with the user's token and a shell's functions in it."""
        kept, token = dict(own), self._link.endpoint.token
        for name, value in template.jobEnvironment.items():
            if name == "DIRAC_WMS_TOKEN" or token in value or _LOGIN.search(value):
                self._link.listener.warned(f"{name} is left out of jobEnvironment, since it holds a token")
            elif not _VARIABLE.fullmatch(name):
                self._link.listener.warned(
                    f"{name[:100]!r} is left out of jobEnvironment: it can't name a variable"
                )
            else:
                kept.setdefault(name, value)
        return kept


def _grid_engine_variables(paths: Paths, indexes: range | None, pieces: list[Entries]) -> dict[str, str]:
    """DRMAA gives a job no way to learn its id or its index, and programs use these."""
    variables = {"JOB_NAME": paths.name, "SGE_TASK_ID": placeholder(SEQUENCE) if indexes else "undefined"}
    # A job on several nodes needs the batch system's own.
    if not any("NodeGroups" in piece for piece in pieces):
        variables["JOB_ID"] = placeholder("job_id")
    return variables


def _piece(text: str, name: str) -> Entries:
    try:
        entries = read_piece(text, name)
    except BadInput as error:
        hint = ". It is JDL here, such as `Memory = 2000;`" if text.lstrip().startswith("-") else ""
        raise BadInput(error.message + hint) from None
    for key in filter(_RESERVED.fullmatch, entries):
        raise BadInput(f"{name} can't set {entries[key].name}: a session makes its own groups and subjobs")
    return entries


def _sequence(indexes: range | None) -> dict[str, object]:
    if not indexes:
        return {}
    parts = {"Parameters": len(indexes), "ParameterStart": indexes.start, "ParameterStep": indexes.step}
    return {f"{part}.{SEQUENCE}": value for part, value in parts.items()}


def _timing(template: Template) -> dict[str, int | None]:
    now = time.time()
    start = times.moment("startTime", template.startTime, now) if template.startTime else None
    # What a deadline leaves out is filled in from the earliest start, as the specification says.
    earliest = max(now, start or 0)
    deadline = (
        times.moment("deadlineTime", template.deadlineTime, earliest) if template.deadlineTime else None
    )
    if start and deadline and deadline <= start:
        raise ConflictingAttributeValuesException("deadlineTime must come after startTime")
    for kind in ("WallclockTimeLimit", "RunDurationLimit"):
        if getattr(template, f"soft{kind}") > getattr(template, f"hard{kind}") > 0:
            raise ConflictingAttributeValuesException(f"soft{kind} is above hard{kind}")
    return {
        "NotBefore": start,
        "Deadline": deadline,
        "ElapsedTimeLimit": template.hardWallclockTimeLimit or None,
        "WallTime": template.hardRunDurationLimit or None,
        # Both soft limits are estimates for the scheduler, and end no job.
        "CPUTime": template.softRunDurationLimit or template.softWallclockTimeLimit or None,
    }
