"""The log of a server or an agent, on standard error."""

import logging
import time

from dirac_wms.cli.text import printable


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # Messages quote names that users chose, which must not forge a line of their own.
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
        text = printable(record.message, keep="\n").replace("\n", "\n    ")
        return f"{stamp} {record.levelname} {text}"


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("dirac_wms").setLevel(logging.INFO)
