"""Plain text for people. Whatever a user or a job wrote is shown as text, and can't steer a terminal."""

import json
import os
import sys
from typing import TextIO

from dirac_wms.core.text import plural as plural
from dirac_wms.core.text import printable as printable


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2 if is_terminal(sys.stdout) else None))


def print_verbatim(data: bytes) -> None:
    """Exactly these bytes, except on a terminal."""
    if sys.stdout.isatty():
        text = printable(data.decode(errors="replace").replace("\r\n", "\n"), keep="\n\t")
        print(text, end="" if text.endswith("\n") or not text else "\n")
    else:
        sys.stdout.buffer.write(data)


def note(message: str) -> None:
    """To standard error. Work doesn't stop because nobody reads that any more."""
    try:
        print(printable(message, keep="\n"), file=sys.stderr, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def warn(message: str) -> None:
    note(f"warning: {message}")


def complain(message: str) -> None:
    note(f"dirac-wms: {message}")
