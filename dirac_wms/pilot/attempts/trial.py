"""For `doctor`: runs a shipped script in each way in which this pilot would run a job."""

from __future__ import annotations

import base64
import hashlib
import io
from collections.abc import Callable, Mapping
from typing import IO, Any

from dirac_wms.pilot.attempts.attempt import Attempt, AttemptContext
from dirac_wms.pilot.attempts.outbox import Outbox
from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.pilot.common.confinement import ISOLATION_ATTRIBUTE, Confinement
from dirac_wms.pilot.staging.server_files import ConnectionPool, Terms
from dirac_wms.wire import tar_writing
from dirac_wms.wire.errors import WireError
from dirac_wms.wire.messages import INLINE_BYTES, Assignment, Report

_NAME = "trial.sh"
_WORD = "it works"
_SCRIPT = f"""#!/bin/sh
echo {_WORD} >written && cat written >"$TMPDIR/written" && cat "$TMPDIR/written"
""".encode()
_ARCHIVE = b"".join(
    tar_writing.compressed(tar_writing.file_entry(_NAME, len(_SCRIPT), io.BytesIO(_SCRIPT), executable=True))
)
_SECONDS = 120


def trial_job(attempt: int = 1) -> Assignment:
    return {
        "job": 0,
        "attempt": attempt,
        "key": "",
        "executable": _NAME,
        "shipped": True,
        "cores": 1,
        "inputs": [{"name": _NAME, "sha256": hashlib.sha256(_ARCHIVE).hexdigest()}],
        "elapsed_limit_seconds": _SECONDS,
    }


def trial_files() -> ConnectionPool:
    """Stands in for the server, which has never heard of that job."""
    terms = Terms()
    terms.max_sandbox_bytes = INLINE_BYTES
    return ConnectionPool(_Shipper, terms, 0)


def run_trials(config: PilotConfig, context: AttemptContext, is_leaving: Callable[[], object]) -> str:
    """Why one failed, or nothing. It turns the loop meanwhile."""
    jobs = {"a trial script": trial_job()} if config.trusted_owners else {}
    if context.starter.attributes[ISOLATION_ATTRIBUTE] != "none":
        jobs["a confined trial script"] = job = trial_job(2)
        job["owner"], job["isolate"] = next(iter(Confinement(**(config.isolation or {})).accounts), ""), True
    for what, job in jobs.items():
        outbox = Outbox()
        own = context._replace(
            connections=trial_files(), outbox=outbox, on_staged=Attempt.start, on_end=lambda _: None
        )
        attempt = Attempt(job, own)
        attempt.stage([])
        while not outbox.results:
            context.loop.turn()
            if is_leaving():
                attempt.stop()
        if cause := failure(outbox.batch()[-1]):
            return f"{what} failed: {cause}"
    return ""


def failure(report: Report) -> str:
    """Why the trial job didn't do its work, by its last report, or nothing."""
    logs = {
        kind: base64.b64decode(file.get("data", "")).decode(errors="replace").strip()
        for kind, file in report.get("files", {}).items()
    }
    if report.get("outcome") == "succeeded":
        return "" if _WORD in logs.get("stdout", "") else "its output didn't come back"
    said, message = logs.get("stderr", "").rpartition("\n")[2][:300], report.get("message", "")
    return message if said in message else f"{message}: {said}"


class _Shipper:
    """A `Transport` that has the one input."""

    def download(self, path: str, sink: IO[bytes], headers: Mapping[str, str], /) -> None:
        sink.write(_ARCHIVE)

    def _refuse(self, *_: object) -> Any:
        raise WireError("a trial's logs must be short")

    call = post = upload = _refuse

    def abort(self) -> None:
        pass

    def close(self) -> None:
        pass
