"""A job's history, as its page shows it."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from dirac_wms.core.records import HistoryRecord


class Step(NamedTuple):
    record: HistoryRecord
    seconds: float | None  # until the next one
    is_new_day: bool


def timeline(history: Sequence[HistoryRecord]) -> list[Step]:
    times = [datetime.fromisoformat(record["Time"]) for record in history]
    return [
        Step(
            record,
            (times[index + 1] - time).total_seconds() if index + 1 < len(times) else None,
            not index or time.date() != times[index - 1].date(),
        )
        for index, (record, time) in enumerate(zip(history, times, strict=True))
    ]
