"""Adds up facts by their labels and by steps of time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from dirac_wms.core.errors import TooLarge
from dirac_wms.db.database import Transaction
from dirac_wms.services.accounting.facts import FIGURES, PEAK, SPREAD
from dirac_wms.services.accounting.periods import Period

# The start of a step, which is 0 if there are no steps, and the labels.
Key = tuple[int, tuple[Any, ...]]
_SPREAD = range(len(SPREAD))
_COUNTED = range(len(SPREAD), len(FIGURES) - 1)


def new_figures() -> list[float]:
    return [0.0] * len(FIGURES)


def combine(total: list[float], more: Sequence[float]) -> None:
    for index in range(len(total) - 1):
        total[index] += more[index]
    total[-1] = max(total[-1], more[-1])


class Tally:
    def __init__(self, labels: Sequence[str], step: int, most_cells: float = float("inf")) -> None:
        self.cells: dict[Key, list[float]] = defaultdict(new_figures)
        self._labels = labels
        self._step = step
        self._most_cells = most_cells

    def read(
        self, tx: Transaction, facts: sa.FromClause, period: Period, conditions: Iterable[Any] = ()
    ) -> "Tally":
        """Adds the part of each fact that lies in the period. One with no `ended` lasts no time.

        The database adds up those that lie within one step. Only the others come here one by one.
        """
        began, ended = facts.c.began, facts.c.get("ended", facts.c.began)
        labels = [facts.c[name] for name in self._labels]
        is_whole, step = (began >= period.since) & (ended < period.until), sa.literal(0)
        if self._step:
            first, last = (self._step_of(tx, time) for time in (began, ended))
            is_whole, step = is_whole & (first == last), last
        figures = (
            (sa.func.max if name == PEAK else sa.func.sum)(facts.c[name]) if name in facts.c else sa.null()
            for name in FIGURES
        )
        query = (
            sa.select(sa.func.min(began), sa.func.max(ended), *figures, *labels)
            .where(ended >= period.since, began < period.until, *conditions)
            .group_by(*labels, sa.case((is_whole, step), else_=began), sa.case((is_whole, -1), else_=ended))
        )
        first_label = 2 + len(FIGURES)
        with tx.execute(query) as rows:
            row: Any
            for row in rows:
                values = [float(value or 0) for value in row[2:first_label]]
                self._add(period, row[0], row[1], values, row[first_label:])
                if len(self.cells) > self._most_cells:
                    raise TooLarge(
                        f"the report has more than {self._most_cells:,} rows: "
                        "shorten the period, group by less, or filter"
                    )
        return self

    def absorb(self, other: "Tally") -> None:
        for key, figures in other.cells.items():
            combine(self.cells[key], figures)

    def deduct(self, other: "Tally") -> None:
        """Takes out what was absorbed once too often. A peak is none the higher for that."""
        for key, figures in other.cells.items():
            cell = self.cells[key]
            cell[:-1] = [max(0.0, mine - theirs) for mine, theirs in zip(cell[:-1], figures, strict=False)]

    def _step_of(self, tx: Transaction, time: sa.ColumnElement[Any]) -> Any:
        if tx.is_mysql:
            return sa.func.floor(time).op("DIV")(self._step)
        return sa.cast(time, sa.Integer).op("/")(self._step)

    def _add(
        self, period: Period, began: float, ended: float, values: list[float], labels: tuple[Any, ...]
    ) -> None:
        step, start, end = self._step, max(began, period.since), min(ended, period.until)
        if ended < period.until:
            cell = self.cells[int(ended // step) * step if step else 0, labels]
            if began == ended:
                return combine(cell, values)
            for index in _COUNTED:
                cell[index] += values[index]
            cell[-1] = max(cell[-1], values[-1])
        while start < end:
            step_start = int(start // step) * step if step else 0
            stop = min(end, step_start + step) if step else end
            cell, share = self.cells[step_start, labels], (stop - start) / (ended - began)
            for index in _SPREAD:
                cell[index] += values[index] * share
            start = stop
        return None
