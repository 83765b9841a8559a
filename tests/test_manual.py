import re

from tests.support.needs import ROOT

PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]


def test_the_promises_name_tests_that_exist():
    defined = {
        name for path in (ROOT / "tests").rglob("*.py") for name in re.findall(r"def (\w+)", path.read_text())
    }
    promises = re.split(r"\n\d+\. ", (ROOT / "docs/promises.md").read_text())[1:]
    assert len(promises) == 10
    for promise in promises:
        assert set() < set(re.findall(r"`(\w+_\w+)`", promise)) <= defined


def test_links_lead_to_files():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
