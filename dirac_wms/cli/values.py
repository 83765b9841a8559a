"""Reads what people type: job ids, files of them, counts, checksums and lengths of time."""

import argparse
import re
import sys

from dirac_wms.core.errors import BadInput, TooLarge
from dirac_wms.core.limits import MB, QUANTITY
from dirac_wms.core.text import decode

_ID_FILE_BYTES = 32 * MB
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}


def job_ids(text: str) -> list[int | str]:
    """Ids and ranges, by blanks or commas. A range stays a range, however long it is."""
    found: list[int | str] = []
    for word in text.replace(",", " ").split():
        first, dash, last = word.partition("-")
        if not _is_id(first) or (dash and not _is_id(last)):
            raise BadInput(f"{word[:50]!r} is neither a job id nor a range such as 10-20")
        if dash and int(first) > int(last):
            raise BadInput(f"the range {word} runs backwards")
        found.append(f"{int(first)}-{int(last)}" if dash else int(first))
    return found


def read_id_file(name: str) -> list[int | str]:
    """Takes comments, any line ends and a BOM, and the `JobID = 11` lines that `submit` prints."""
    if name == "-":
        data = sys.stdin.buffer.read(_ID_FILE_BYTES + 1)
    else:
        with open(name, "rb") as file:
            data = file.read(_ID_FILE_BYTES + 1)
    if len(data) > _ID_FILE_BYTES:
        raise TooLarge(f"{name}: a file of ids may have at most {_ID_FILE_BYTES // MB} MB; use ranges")
    found: list[int | str] = []
    for number, line in enumerate(decode(data).splitlines(), 1):
        text = line.lstrip("\N{BYTE ORDER MARK}").partition("#")[0]
        try:
            found += job_ids(text.removeprefix("JobID = "))
        except BadInput as error:
            raise BadInput(f"{name}:{number}: {error.message}") from None
    return found


def one_id(text: str) -> int:
    if not _is_id(text):
        raise argparse.ArgumentTypeError(f"{text[:50]!r} is not an id")
    return int(text)


def count(text: str) -> int:
    if not _is_id(text) or int(text) > QUANTITY:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {QUANTITY}, not {text[:50]!r}")
    return int(text)


def sha256(text: str) -> str:
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
        raise argparse.ArgumentTypeError(f"expected 64 hexadecimal digits, not {text[:80]!r}")
    return text.lower()


def duration_seconds(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+) ?([smhdwy]?)", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(
            f"expected seconds, or a time like 10m, 12h or 30d, not {text[:50]!r}"
        )
    return float(match[1]) * _UNIT_SECONDS[match[2]]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 18 and int(text) > 0
