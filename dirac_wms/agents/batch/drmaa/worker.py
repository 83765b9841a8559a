"""The process that holds a DRMAA session. It reads a line of JSON for each request, and answers with one."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

# After any other failure of a submission, the job may exist.
_REFUSALS = (
    *("DeniedByDrmException", "AuthorizationException", "TryLaterException"),
    *("InvalidAttributeFormatException", "InvalidAttributeValueException", "InvalidArgumentException"),
    *("ConflictingAttributeValuesException", "InvalidJobTemplateException"),
)
# Older releases of slurm-drmaa pass Slurm's words on as an internal error.
_NO_SUCH_JOB = "Invalid job id specified"
# These are about the system or the session, whichever job was asked about.
_OUTAGES = ("DrmCommunicationException", "NoActiveSessionException", "DrmsInitException")
_NO_CONTROLLER = "Unable to contact slurm controller"
# So that it fits in one write to a pipe.
_ENDS_IN_AN_ANSWER = 20


class Worker:
    def __init__(self) -> None:
        self.drmaa: Any = None
        self.session: Any = None

    def open(self, contact: str) -> str:
        # Importing it loads the C library.
        import drmaa

        session = drmaa.Session()
        session.initialize(contact or None)
        self.drmaa, self.session = drmaa, session
        return str(session.drmsInfo)

    def submit(self, attributes: dict[str, str], arguments: list[str], receipt: str) -> str:
        helpers, template = self.drmaa.helpers, self.session.createJobTemplate()
        try:
            # By their C names, because the package's own properties garble time limits.
            for name, value in attributes.items():
                helpers.c(self.drmaa.wrappers.drmaa_set_attribute, template, name.encode(), value.encode())
            template.args = arguments
            batch_id = str(self.session.runJob(template))
        finally:
            self.session.deleteJobTemplate(template)
        # Noted here, since the agent may have been killed while it waited.
        with contextlib.suppress(OSError):
            Path(receipt).write_text(f"{batch_id}\n")
        return batch_id

    def status(self, batch_id: str) -> tuple[str, str]:
        """The state, and how it ended if this session knows, or the library's error about this job."""
        state, fault = self._state(batch_id)
        if state not in ("done", "failed"):
            return state, fault
        if state == "failed":
            self._terminate(batch_id)
        try:
            return state, _ending(self.session.wait(batch_id, self.session.TIMEOUT_NO_WAIT))
        except Exception:  # a job that never ran gives a plain Exception
            return state, ""

    def ended(self) -> list[tuple[str, str]]:
        """Some of this session's jobs that have ended, and how. The library then forgets them."""
        found: list[tuple[str, str]] = []
        # The library raises when there are no more. After any other failure, each job has its turn.
        with contextlib.suppress(Exception):
            while len(found) < _ENDS_IN_AN_ANSWER:
                info = self.session.wait(self.session.JOB_IDS_SESSION_ANY, self.session.TIMEOUT_NO_WAIT)
                if info.wasAborted:
                    self._terminate(info.jobId)
                found.append((str(info.jobId), _ending(info)))
        return found

    def _state(self, batch_id: str) -> tuple[str, str]:
        try:
            return str(self.session.jobStatus(batch_id)), ""
        except self.drmaa.errors.DrmaaException as error:
            if isinstance(error, self.drmaa.InvalidJobException) or _NO_SUCH_JOB in str(error):
                return "missing", ""
            if type(error).__name__ in _OUTAGES or _NO_CONTROLLER in str(error):
                raise
            return "undetermined", _words(error)

    def _terminate(self, batch_id: str) -> None:
        """Grid Engine keeps a failed job in Eqw, and LoadLeveler may rerun a vacated one."""
        with contextlib.suppress(self.drmaa.errors.DrmaaException):
            self.session.control(batch_id, "terminate")

    def cancel(self, batch_id: str) -> str:
        """Why it was refused, or nothing. One job's refusal must not keep the others from being cancelled."""
        try:
            self.session.control(batch_id, "terminate")
        except self.drmaa.errors.DrmaaException as error:
            # Libraries disagree on how to say that it has already ended.
            if self._state(batch_id)[0] not in ("done", "failed", "missing"):
                return _words(error)
        return ""


def _words(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


def _ending(info: Any) -> str:
    if info.hasSignal:
        return f"ended by {info.terminatedSignal}"
    return "aborted" if info.wasAborted else ""


def main(seconds: float) -> None:
    # The library may print, which mustn't get among the answers.
    answers = os.dup(1)
    os.dup2(2, 1)
    worker = Worker()
    for line in sys.stdin:
        # Unhandled, the signal ends a call that hangs even if the agent is no longer there to do so.
        signal.setitimer(signal.ITIMER_REAL, seconds)
        method, *arguments = json.loads(line)
        try:
            answer = {"value": getattr(worker, method)(*arguments)}
        except Exception as error:
            answer = {"error": _words(error), "refused": type(error).__name__ in _REFUSALS}
        signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            os.write(answers, json.dumps(answer).encode() + b"\n")
        except BrokenPipeError:
            break
    signal.setitimer(signal.ITIMER_REAL, seconds)
    if worker.session:
        worker.session.exit()


if __name__ == "__main__":
    main(float(sys.argv[1]))
