import csv
import sys
from xml.etree import ElementTree

import pytest

from dirac_wms.cli.display.usage_plot import draw
from dirac_wms.cli.main import main
from dirac_wms.core.usage import FIGURES, write_csv

NAMES = [
    "=1+1",
    " @SUM(A1)",
    "-2",
    "a;=cmd",
    'say "x",\r\ny',
    "_$\\frac$",
    "<b>名</b>",
    "eight",
    "nine",
    "ten",
]


def report(by, rows):
    total = {figure.field: 7200 for figure in FIGURES.values()}
    rows = [dict(zip(by, labels, strict=True)) | total for labels in rows]
    return {"Since": "2026-11-01T00:00", "Until": "2027-01-01T00:00", "By": by, "Rows": rows, "Total": total}


def test_csv_holds_no_formula_and_keeps_each_name_in_one_cell(capsys):
    write_csv(report(["Owner"], [[name] for name in NAMES[:5]]), sys.stdout)
    lines = capsys.readouterr().out.splitlines()
    rows = list(csv.DictReader(lines))
    assert [row["Owner"] for row in rows] == ["'=1+1", "' @SUM(A1)", "'-2", "a;=cmd", 'say "x",\\r\\ny']
    assert lines[4].startswith('"a;=cmd",7200,')


@pytest.mark.parametrize(
    ("by", "rows", "figure", "texts"),
    [
        (["Owner"], [[name] for name in NAMES], "core", {"Wasted", "Idle pilots", *NAMES[5:]}),
        (["Month", "Owner"], [["2026-12", name] for name in NAMES], "jobs", {"2 more", *NAMES[5:8]}),
        (["Hour"], [["2026-11-02T03:00Z"], ["2026-12-02T03:00Z"]], "wait", {"Mean wait (minutes) by hour"}),
        (["Day"], [], "core", {"Nothing ran in this period"}),
    ],
)
def test_a_plot_shows_names_as_text(tmp_path, by, rows, figure, texts):
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        draw(report(by, rows), FIGURES[figure], tmp_path / "a.SVG")
    assert texts <= {text.strip() for text in ElementTree.parse(tmp_path / "a.SVG").getroot().itertext()}


def test_a_plot_that_cannot_be_made_is_refused_before_the_server_is_asked(monkeypatch, capsys):
    assert main(["accounting", "--plot", "a.gif"]) == 2
    assert ".svg or .png" in capsys.readouterr().err
    monkeypatch.delitem(sys.modules, "dirac_wms.cli.display.usage_plot")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["accounting", "--plot", "a.png"]) == 2
    assert "pip install 'dirac-wms[plot]'" in capsys.readouterr().err
