"""Reads a batch job's reports. One that the server refused would hold up every other job's."""

import base64

import msgspec

from dirac_wms.agents.direct.folder import Folder, Tampered
from dirac_wms.core.limits import MB, QUANTITY
from dirac_wms.pilot.common import spool
from dirac_wms.wire.messages import (
    ERROR_LINE_CHARACTERS,
    INLINE_BYTES,
    PEEK_BYTES,
    Assignment,
    Outcome,
    Report,
)

_REPORT_BYTES = 4 * MB
_NODE_BYTES = 4096
_MESSAGE_CHARACTERS = 500
_EVENTS = {spool.REPORT: ("started", "exited", "ended"), spool.LOG: ("log",)}


def blank(job: Assignment) -> Report:
    return {"job": job["job"], "attempt": job["attempt"], "key": job["key"], "event": "ended"}


def ending(job: Assignment, outcome: Outcome, message: str) -> Report:
    return {**blank(job), "outcome": outcome, "message": plain(message)}


def refusal(job: Assignment, cause: str, pause_seconds: float) -> Report:
    return {**ending(job, "refused", cause), "pause_seconds": pause_seconds}


def plain(message: str) -> str:
    return message[:_MESSAGE_CHARACTERS].encode(errors="replace").decode()


def read_report(folder: Folder, name: str, job: Assignment) -> Report | None:
    """It is about this attempt, whatever it says. Raises Tampered or OSError."""
    if (data := folder.read(name, _REPORT_BYTES)) is None:
        return None
    try:
        report = msgspec.json.decode(data, type=Report)
        _check(report, name)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise Tampered(f"{name} is not a pilot's report") from None
    report.update({"job": job["job"], "attempt": job["attempt"], "key": job["key"]})
    # Only the agent deals with the batch system and the storage elements.
    report.pop("batch_id", None)
    report.pop("faults", None)
    report.pop("pause_seconds", None)
    if report["event"] != "ended" or report.get("outcome") != "succeeded":
        report.pop("stored", None)
    if node := report.get("node"):
        # The server refuses a call with an expression that it can't read.
        report["node"] = {"host": node["host"], "total": node["total"], "attributes": node["attributes"]}
    if "message" in report:
        report["message"] = plain(report["message"])
    if "error_line" in report:
        report["error_line"] = report["error_line"][:ERROR_LINE_CHARACTERS]
    return report


def _check(report: Report, name: str) -> None:
    numbers = [
        report.get("exit_code", 0),
        report.get("signal", 0),
        report.get("wall_seconds", 0),
        report.get("cpu_seconds", 0),
        report.get("memory_mb", 0),
    ]
    if node := report.get("node"):
        total = node["total"]
        numbers += [total["cores"], total["memory_mb"], total["disk_mb"], total["gpus"]]
    limit = PEEK_BYTES if name == spool.LOG else INLINE_BYTES
    inline = [file.get("data", "") for file in report.get("files", {}).values()]
    if (
        report["event"] not in _EVENTS[name]
        or not all(0 <= number <= QUANTITY for number in numbers)
        or len(msgspec.json.encode(node)) > _NODE_BYTES
        or any(len(base64.b64decode(text, validate=True)) > limit for text in inline)
    ):
        raise ValueError(name)
