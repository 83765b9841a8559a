"""Turns archived attempts into the rows that reports are made from."""

from collections.abc import Sequence

from dirac_wms.db.database import Transaction


def record(archive: Transaction, batch: int, job_ids: Sequence[int]) -> None:
    """In the transaction that has copied these jobs. Repeating it, under any batch number, is harmless."""
