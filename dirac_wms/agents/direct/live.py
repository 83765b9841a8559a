"""Passes on what running jobs say of themselves, and what the server wants of them.

Each way, only the latest counts. What can't be believed is ignored, since it isn't the job's result.
"""

import base64
import json
import logging
from collections.abc import Collection, Iterable
from typing import TypeVar

import msgspec

from dirac_wms.agents.direct.attempts import DirectAttempts, Entry
from dirac_wms.agents.direct.folder import Tampered
from dirac_wms.core.limits import QUANTITY
from dirac_wms.pilot.common import spool
from dirac_wms.wire import live
from dirac_wms.wire.live import Word
from dirac_wms.wire.messages import CALL_BYTES, Usage

log = logging.getLogger(__name__)

_USAGE_BYTES = 1024
_LARGEST_NUMBER = 2**62
# Every call repeats this part of a word. Twice what the limits allow, for JSON's escapes.
_LASTING_BYTES = 2 * live.MAX_OPEN_BARRIERS * (3 * live.MESSAGE_BYTES + 200)
_Told = TypeVar("_Told", Word, Usage)


def gather(board: DirectAttempts, entry: Entry) -> None:
    """Reads the job's word and usage. Raises OSError."""
    word = _read(entry, spool.WORD, CALL_BYTES, Word)
    if word and word != entry.word and _is_sound(word):
        entry.word, board.has_tidings = word, True
    if board.wants_usage and entry.progress and (usage := _read(entry, spool.USAGE, _USAGE_BYTES, Usage)):
        amounts = (usage["memory_mb"], usage["cpu_seconds"], usage["wall_seconds"])
        if all(0 <= amount <= QUANTITY for amount in amounts):
            before, entry.usage = entry.usage, usage
            if before is None or before["memory_mb"] != usage["memory_mb"]:
                board.has_tidings = True


def pass_wishes(board: DirectAttempts, entry: Entry) -> None:
    wishes: spool.Wishes = {"usage": True} if board.wants_usage else {}
    if entry.orders:
        wishes["orders"] = entry.orders
    if not (wishes or entry.wished):
        return
    data = json.dumps(wishes).encode()
    if hash(data) != entry.wished:
        try:
            entry.folder.put(spool.WISHES, data)
        except OSError as error:
            log.debug("Can't write the wishes for job %d yet: %s", entry.id[0], error, extra=entry.log_fields)
        else:
            entry.wished = hash(data)


def word_of(entry: Entry) -> Word | None:
    """What the server is to hear of this attempt, if anything."""
    if entry.orders:
        return live.once_obeyed(entry.word or {"job": entry.id[0], "attempt": entry.id[1]}, entry.orders)
    return entry.word if entry.word and len(entry.word) > 2 else None


def words(entries: Iterable[Entry], reporting: Collection[Entry]) -> list[Word]:
    """Tellings beyond a call's size wait for the next call, unless they go with a report."""
    found, size = [], 0
    for entry in entries:
        if not (word := word_of(entry)):
            continue
        if "telling" in word and entry not in reporting:
            if size > CALL_BYTES:
                word = _lasting(word)
            else:
                size += len(msgspec.json.encode(word))
        found.append(word)
    return found


def _read(entry: Entry, name: str, limit: int, kind: type[_Told]) -> _Told | None:
    """It is about this attempt, whatever it says."""
    try:
        if (data := entry.folder.read(name, limit)) is None:
            return None
        told = msgspec.json.decode(data, type=kind)
    except (Tampered, ValueError, msgspec.DecodeError, RecursionError):
        return None
    told["job"], told["attempt"] = entry.id
    return told


def _is_sound(word: Word) -> bool:
    telling = word.get("telling", live.Telling(serial=0))
    chunks = telling.get("chunks", [])
    numbers = [
        *(telling["serial"], *word.get("windows", ())),
        *(each["ticket"] for each in word.get("check_ins", ())),
        *(number for each in chunks for number in (each["window"], each["offset"])),
    ]
    try:
        for each in chunks:
            base64.b64decode(each["data"], validate=True)
    except ValueError:
        return False
    is_small = len(msgspec.json.encode(_lasting(word))) <= _LASTING_BYTES
    return is_small and all(0 <= number < _LARGEST_NUMBER for number in numbers)


def _lasting(word: Word) -> Word:
    rest = word.copy()
    rest.pop("telling", None)
    return rest
