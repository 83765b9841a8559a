"""Writes the receipt of a merged output, a page at a time."""

import os
from pathlib import Path

from dirac_wms.client.session import Session
from dirac_wms.core.receipts import NAME, Receipt, free_name
from dirac_wms.core.text import plural

_GAPS_NAMED = 5


def write_receipt(session: Session, parent: int, merge_attempt: int, folder: Path) -> str:
    """Returns the file's name, which is never that of an output. The listener is warned of gaps."""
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
    if receipt.gaps["JobIDs"]:
        session.listener.warned(f"job {parent}'s merge lacks {_gaps(receipt)}; {name} has the details")
    return name


def _gaps(receipt: Receipt) -> str:
    ids = receipt.gaps["JobIDs"]
    amounts = ((receipt.gaps["Events"], "event"), (receipt.gaps["Files"], "input file"))
    lost = "".join(f", with {plural(count, noun)}" for count, noun in amounts if count)
    named = ", ".join(map(str, ids[:_GAPS_NAMED])) + " and more" * (len(ids) > _GAPS_NAMED)
    return f"{len(ids):,} of {receipt.subjobs:,} subjobs ({named}){lost}"
