"""Shows an accounting report as a table."""

from dirac_wms.cli.display.tables import show_table
from dirac_wms.cli.display.text import printable
from dirac_wms.core.usage import FIGURES, Row, amount


def label(row: Row, name: str) -> str:
    return printable(row[name] or "-")


def show_report(report: Row) -> None:
    by, total = report["By"], report["Total"]
    figures = [f for name, f in FIGURES.items() if name != "idle" or f.of(total) is not None]
    lines = [([label(row, name) for name in by], row) for row in report["Rows"] if by]
    lines.append((["Total", *[""] * len(by)][: len(by)], total))
    show_table(
        [*by, *(figure.heading for figure in figures)],
        ([*labels, *(amount(figure.of(row)) for figure in figures)] for labels, row in lines),
    )
