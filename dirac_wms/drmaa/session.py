"""DRMAA's session. A process has one, which every thread and every Session object shares."""

import math
import operator
import os
import re
import threading
from collections.abc import Callable, Iterable
from typing import Any, Self

import dirac_wms
from dirac_wms.core.limits import SUBJOBS
from dirac_wms.drmaa import const, errors
from dirac_wms.drmaa.engine import ACTIONS, Engine
from dirac_wms.drmaa.helpers import Version
from dirac_wms.drmaa.link import Link, translated
from dirac_wms.drmaa.results import JobInfo
from dirac_wms.drmaa.template import ATTRIBUTES, Template

__all__ = ["JobInfo", "JobTemplate", "Session"]

JobId = str | bytes

_ID = re.compile(r"[0-9]{1,18}")
_LAST_INDEX = 2**31 - 1
_opening = threading.Lock()
_engine: Engine | None = None


def _active() -> Engine:
    engine = _engine
    if engine is None:
        raise errors.NoActiveSessionException("there is no session: call initialize first")
    return engine


def _after_fork() -> None:
    global _opening
    _opening = threading.Lock()
    if _engine:
        _engine.start_afresh()


os.register_at_fork(after_in_child=_after_fork)


class JobTemplate(Template):
    """What to run. Any attribute can be given as a keyword."""

    def __init__(self, **kwargs: object) -> None:
        _active()
        for name, value in kwargs.items():
            setattr(self, name, value)


class _Fact:
    """Text that can be read from the class as well as from an object."""

    def __init__(self, read: Callable[[Engine | None], str]) -> None:
        self._read = read

    def __get__(self, *_: object) -> str:
        return self._read(_engine)


class Session:
    TIMEOUT_WAIT_FOREVER, TIMEOUT_NO_WAIT = const.TIMEOUT_WAIT_FOREVER, const.TIMEOUT_NO_WAIT
    JOB_IDS_SESSION_ALL, JOB_IDS_SESSION_ANY = const.JOB_IDS_SESSION_ALL, const.JOB_IDS_SESSION_ANY

    contact = _Fact(lambda engine: engine.link.contact if engine else "")
    drmsInfo = _Fact(
        lambda engine: f"dirac-wms {engine.link.server['version'] if engine else dirac_wms.__version__}"
    )
    drmaaImplementation = f"dirac_wms.drmaa {dirac_wms.__version__}"
    version = Version(1, 0)

    def __init__(self, contactString: str | bytes | None = None) -> None:
        self.contactString = contactString

    def __enter__(self) -> Self:
        self.initialize(self.contactString)
        return self

    def __exit__(self, *_: object) -> None:
        self.exit()

    @staticmethod
    def initialize(contactString: str | bytes | None = None) -> None:
        """Opens a new session or, given an earlier one's `contact`, takes that one up."""
        global _engine
        if not isinstance(contactString, str | bytes | None):
            raise errors.InvalidContactStringException("a contact string must be text")
        with _opening:
            if _engine:
                raise errors.AlreadyActiveSessionException("this process has a session: call exit first")
            link = Link(os.fsdecode(contactString or ""))
            try:
                with translated(errors.DrmsInitException):
                    _engine = Engine(link)
            finally:
                if not _engine:
                    link.close()

    @staticmethod
    def exit() -> None:
        """The jobs go on. Threads that wait for them get NoActiveSessionException."""
        global _engine
        with _opening:
            engine, _engine = _active(), None
        engine.close()

    @staticmethod
    def createJobTemplate() -> JobTemplate:
        return JobTemplate()

    @staticmethod
    def deleteJobTemplate(jobTemplate: JobTemplate) -> None:
        _template(jobTemplate, may_be_deleted=True).delete()

    @staticmethod
    def runJob(jobTemplate: JobTemplate) -> str:
        """The job's id, which the command line takes too."""
        return _submit(jobTemplate, None)[0]

    @staticmethod
    def runBulkJobs(jobTemplate: JobTemplate, beginIndex: int, endIndex: int, step: int) -> list[str]:
        """One job for each index, with `endIndex` included. They are the subjobs of one parent."""
        try:
            first, last, stride = map(operator.index, (beginIndex, endIndex, step))
        except TypeError:
            raise errors.InvalidArgumentException("the indexes and the step must be integers") from None
        if not (1 <= first <= last <= _LAST_INDEX and 1 <= stride <= _LAST_INDEX):
            raise errors.InvalidArgumentException(
                f"indexes rise from 1 to at most {_LAST_INDEX}, unlike {first} to {last} in steps of {stride}"
            )
        if len(indexes := range(first, last + 1, stride)) > SUBJOBS:
            raise errors.DeniedByDrmException(f"one bulk may have at most {SUBJOBS:,} jobs")
        return _submit(jobTemplate, indexes)

    @staticmethod
    def control(jobId: JobId, operation: str) -> None:
        """`operation` is a JobControlAction. It returns once the server has recorded it."""
        engine, job_id = _active(), _number(jobId, const.JOB_IDS_SESSION_ALL)
        if not isinstance(operation, str) or operation not in ACTIONS:
            raise errors.InvalidArgumentException(f"{operation!r:.100} is none of {', '.join(ACTIONS)}")
        with translated(errors.InvalidJobException):
            engine.control(job_id, operation)

    @staticmethod
    def synchronize(jobIds: Iterable[JobId] | JobId, timeout: float = -1, dispose: bool = False) -> None:
        """Returns when all have ended and their files are in place. `dispose` then reaps them."""
        engine = _active()
        is_lone = isinstance(jobIds, str | bytes) or not isinstance(jobIds, Iterable)
        ids = [_number(each, const.JOB_IDS_SESSION_ALL) for each in ([jobIds] if is_lone else jobIds)]
        with translated(errors.InvalidJobException):
            engine.synchronize([n for n in ids if n is not None], None in ids, _seconds(timeout), dispose)

    @staticmethod
    def wait(jobId: JobId, timeout: float = -1) -> JobInfo:
        """Reaps a job once it has ended and its files are in place. Only one caller ever gets it."""
        engine = _active()
        with translated(errors.InvalidJobException):
            return engine.wait(_number(jobId, const.JOB_IDS_SESSION_ANY), _seconds(timeout))

    @staticmethod
    def jobStatus(jobId: JobId) -> str:
        """A JobState. The job may be any of the user's."""
        engine = _active()
        with translated(errors.InvalidJobException):
            return engine.status(_number(jobId) or 0)


def _template(given: object, may_be_deleted: bool = False) -> Template:
    if not isinstance(given, Template):
        raise errors.InvalidJobTemplateException(f"expected a JobTemplate, not {type(given).__name__}")
    if given._is_deleted and not may_be_deleted:
        raise errors.InvalidJobTemplateException("the job template has been deleted")
    return given


def _submit(given: JobTemplate, indexes: range | None) -> list[str]:
    engine, template = _active(), Template()
    # Another thread may be changing it for its next job.
    vars(template).update(vars(_template(given)))
    for attribute in ATTRIBUTES:
        attribute.check(template)
    if not template.remoteCommand.strip():
        raise errors.DeniedByDrmException("the job template has no remoteCommand")
    with translated(errors.DeniedByDrmException):
        return list(map(str, engine.submit(template, indexes)))


def _number(job_id: Any, wildcard: bytes = b"\0") -> int | None:
    """None for the wildcard."""
    text = (os.fsdecode(job_id) if isinstance(job_id, bytes) else str(job_id)).strip()
    if text == wildcard.decode():
        return None
    if not _ID.fullmatch(text):
        raise errors.InvalidArgumentException(f"{text[:100]!r} is not a job id")
    return int(text)


def _seconds(timeout: object) -> float:
    if timeout == const.TIMEOUT_WAIT_FOREVER:
        return math.inf
    if not isinstance(timeout, int | float) or not timeout >= 0:
        raise errors.InvalidArgumentException(f"a time-out is -1, or seconds from 0, not {timeout!r:.100}")
    return timeout
