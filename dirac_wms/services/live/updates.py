"""A pilot's live status of one attempt, cut down to the server's limits.

Nothing is refused, since in direct mode one job's status shares its call with every other job's reports.
"""

import base64
import re
from itertools import islice

from dirac_wms.wire import live
from dirac_wms.wire.live import CheckIn, Chunk, Word

_NAME = re.compile(live.NAME_PATTERN)
_LARGEST = 2**62


class CheckedWord:
    __slots__ = (
        "check_ins",
        "chunks",
        "credentials",
        "id",
        "parameters",
        "serial",
        "status",
        "suspended",
        "vacating",
        "windows",
    )

    def __init__(self, word: Word) -> None:
        self.id = (word["job"], word["attempt"])
        self.vacating = word.get("vacating", False)
        self.suspended = word.get("suspended", False)
        self.windows = set(word.get("windows", ()))
        self.credentials = word.get("credentials")
        self.check_ins: list[CheckIn] = [
            {**each, "message": each["message"][: live.MESSAGE_BYTES].replace("\n", " ")}
            for each in word.get("check_ins", [])[: live.MAX_OPEN_BARRIERS]
            if _NAME.fullmatch(each["barrier"])
        ]
        self.serial: int | None = None
        self.status: str | None = None
        self.parameters: dict[str, str] | None = None
        self.chunks: list[tuple[int, int, bytes]] = []
        if telling := word.get("telling"):
            self.serial = telling["serial"]
            if "status" in telling:
                self.status = telling["status"][: live.STATUS_BYTES]
            if "parameters" in telling:
                named = islice(telling["parameters"].items(), live.MAX_PARAMETERS)
                self.parameters = {n: value[: live.VALUE_BYTES] for n, value in named if _NAME.fullmatch(n)}
            self.chunks = list(filter(None, map(_decode, telling.get("chunks", [])[: live.MAX_WINDOWS])))

    @property
    def changes_the_job(self) -> bool:
        return self.status is not None or self.parameters is not None


def checked_words(words: list[Word]) -> dict[tuple[int, int], CheckedWord]:
    checked = (CheckedWord(word) for word in words if 0 < word["job"] < _LARGEST)
    return {word.id: word for word in checked}


def _decode(chunk: Chunk) -> tuple[int, int, bytes] | None:
    if not (0 <= chunk["window"] < _LARGEST and 0 <= chunk["offset"] < _LARGEST):
        return None
    try:
        return chunk["window"], chunk["offset"], base64.b64decode(chunk["data"], validate=True)
    except ValueError:
        return None
