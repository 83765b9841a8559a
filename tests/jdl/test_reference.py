"""docs/reference/jdl.md says what the reader does."""

import re

import pytest

from dirac_wms import jdl
from dirac_wms.jdl.classads.expressions import FUNCTIONS
from dirac_wms.jdl.names import ATTRIBUTES
from tests.support.needs import ROOT

PAGE = (ROOT / "docs/reference/jdl.md").read_text()


def section(title):
    return PAGE.partition(f"# {title}\n")[2].partition("\n#")[0]


def rows(title):
    lines = [line for line in section(title).splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def test_the_table_of_attributes():
    assert [row[:4] for row in rows("Attributes")] == [
        [known.name, ", ".join(known.also.split()), known.kind.summary, "yes" if known.changeable else ""]
        for known in ATTRIBUTES
        if not known.unhonoured
    ]


@pytest.mark.parametrize(
    ("title", "refused"), [("Refused attributes", True), ("Attributes with no effect", False)]
)
def test_the_tables_of_attributes_that_are_not_honoured(title, refused):
    listed = {name: row[1] for row in rows(title) for name in row[0].split(", ")}
    assert listed == {
        one.name: one.unhonoured for one in ATTRIBUTES if one.unhonoured and one.refused == refused
    }
    for name in listed:
        description = jdl.parse(f"Executable = a; {name} = x")
        assert (len(description.refusals), len(description.warnings)) == (refused, not refused)


def test_the_list_of_functions():
    assert re.findall(r"`(\w+)`", section("Functions")) == list(FUNCTIONS.values())


@pytest.mark.parametrize(
    "example", re.findall(r"```jdl\n(.*?)```", PAGE, re.DOTALL), ids=lambda text: text[:30]
)
def test_an_example_makes_as_many_jobs_as_it_says(example):
    description = jdl.parse(example)
    assert (description.count, [*description.warnings, *description.refusals]) == (
        int(re.search(r"# (\d+) job", example)[1]),
        [],
    )
