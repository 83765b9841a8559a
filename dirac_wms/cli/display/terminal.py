"""Tables and the progress bar. This module alone imports rich, and it is imported only for a terminal."""

import re
from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

# Cells this short are ids and states, which are hard to read once they are folded.
_UNBROKEN_CHARACTERS = 12
_TIME = re.compile(r"\A(\d{4}-\d\d-\d\d)T(\d\d:\d\d:\d\d)(?:\.\d+)?Z\Z")


def draw_table(columns: Sequence[str], rows: Sequence[Sequence[str]], colours: Mapping[str, str]) -> None:
    """`colours` are for the values of the Status column. Times are shown to the second."""
    rows = [[_TIME.sub(r"\1 \2", cell) for cell in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(columns):
        short = all(len(row[index]) <= _UNBROKEN_CHARACTERS for row in rows)
        table.add_column(name, overflow="fold", no_wrap=short)
    for row in rows:
        cells = zip(columns, row, strict=True)
        table.add_row(
            *(Text(cell, colours.get(cell, "") if name == "Status" else "") for name, cell in cells)
        )
    Console().print(table)


class _ProgressWithLines(Progress):
    lines: Sequence[str] = ()

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        yield from (Text(f"  {line}", no_wrap=True, overflow="ellipsis") for line in self.lines)


class Bar:
    """The latest task on standard error, with any lines below it. It is erased when it is closed."""

    def __init__(self) -> None:
        self._progress = _ProgressWithLines(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TimeElapsedColumn(),
            TextColumn("{task.fields[detail]}", markup=False, table_column=Column(overflow="fold")),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._task: TaskID | None = None
        self._label = ""

    def show(self, label: str, done: int, total: int, detail: str, lines: Sequence[str]) -> None:
        self._progress.lines = lines
        if self._task is not None and label == self._label:
            self._progress.update(self._task, completed=done, total=total or None, detail=detail)
            return
        if self._task is not None:
            self._progress.remove_task(self._task)
        self._task = self._progress.add_task(label, completed=done, total=total or None, detail=detail)
        self._label = label
        self._progress.start()

    def close(self) -> None:
        self._progress.stop()
