"""The log of a server or an agent, on standard error."""

import json
import logging
import time

from dirac_wms.cli.display.text import printable

# What a call may pass in `extra`, to be a field of its own in JSON.
_FIELDS = ("job_id", "attempt", "pilot_id", "state", "source")


def _stamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # Messages quote names that users chose, which must not forge a line of their own.
        text = printable(record.message, keep="\n").replace("\n", "\n    ")
        return f"{_stamp(record.created)}Z {record.levelname} {text}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        extra = vars(record)
        seconds = extra.get("happened_at", record.created)
        line = {
            "time": f"{_stamp(seconds)}.{int(seconds % 1 * 1000):03}Z",
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **{name: extra[name] for name in _FIELDS if name in extra},
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_logging(log_format: str = "text") -> None:
    """It may be called again, once the settings are known."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("dirac_wms").setLevel(logging.INFO)
