"""Writes the receipt of a merged output, a page at a time."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from dirac_wms.client.session import Session
from dirac_wms.core.receipts import NAME, Receipt, free_name
from dirac_wms.core.text import plural

_NAMED = 5


def write_receipt(session: Session, parent: int, merge_attempt: int, folder: Path) -> str:
    """Returns the file's name, which is never an output's. The listener is warned of what isn't whole."""
    name = free_name(lambda name: os.path.lexists(folder / name))
    receipt = Receipt(
        parent, merge_attempt, lambda after: session.call("getJobReceipt", id=parent, after=after)
    )
    with (folder / name).open("x", encoding="ascii") as sink:
        for text in receipt.text():
            sink.write(text)
            session.listener.progressed(f"Writing job {parent}'s receipt", receipt.subjobs, 0)
    if name != NAME:
        session.listener.warned(f"job {parent} has an output called {NAME}, so its receipt is {name}")
    for note in _notes(receipt):
        session.listener.warned(f"job {parent}'s {note}; {name} has the details")
    return name


def _notes(receipt: Receipt) -> Iterator[str]:
    """Whatever makes the result less than that of one job."""
    files = receipt.summary.get("Files", {})
    packed = [(name, file) for name, file in files.items() if file["Method"] == "parts"]
    for name, file in packed[:_NAMED]:
        yield f"{name} is not merged, since {file['Reason']}: its parts are in {file['Path']}"
    if len(packed) > _NAMED:
        yield f"merge left {plural(len(packed) - _NAMED, 'more file')} in parts"
    if objects := [f"{each} in {name}" for name, file in files.items() for each in file.get("NotAdded", ())]:
        yield f"merge left a cycle for each part of {_named(objects)}, which hadd can't add"
    if left := receipt.summary.get("InCatalogue"):
        yield f"OutputData ({_named(left)}) is not merged: its parts are in the catalogue"
    if receipt.gaps["JobIDs"]:
        yield f"merge lacks {_gaps(receipt)}"
    if receipt.empty:
        yield f"merge had no file from {_share(receipt.empty, receipt)}"
    givers = receipt.subjobs - receipt.gaps["Subjobs"] - len(receipt.empty)
    if fewer := [name for name, file in files.items() if sum(b - a + 1 for a, b in file["Subjobs"]) < givers]:
        yield f"merge had {_named(fewer)} from only some of the subjobs"


def _named(items: Sequence[object]) -> str:
    return ", ".join(map(str, items[:_NAMED])) + " and more" * (len(items) > _NAMED)


def _share(ids: Sequence[int], receipt: Receipt) -> str:
    return f"{len(ids):,} of {receipt.subjobs:,} subjobs ({_named(ids)})"


def _gaps(receipt: Receipt) -> str:
    amounts = ((receipt.gaps["Events"], "event"), (receipt.gaps["Files"], "input file"))
    lost = "".join(f", with {plural(count, noun)}" for count, noun in amounts if count)
    return _share(receipt.gaps["JobIDs"], receipt) + lost
