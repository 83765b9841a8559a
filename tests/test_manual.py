"""What holds for every page of the manual."""

import re
import shlex
from itertools import takewhile

from dirac_wms import jdl
from dirac_wms.agents.main import load_settings
from dirac_wms.api.operations import OPERATIONS
from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.command_table import COMMANDS
from dirac_wms.cli.main import main
from scripts import reference_tables
from tests.support.needs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")]


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_promises_name_tests_that_exist():
    defined = {
        name for path in (ROOT / "tests").rglob("*.py") for name in re.findall(r"def (\w+)", path.read_text())
    }
    promises = re.split(r"\n\d+\. ", (ROOT / "docs/developers/promises.md").read_text())[1:]
    assert len(promises) == 17
    for promise in promises:
        assert set() < set(re.findall(r"`(\w+_\w+)`", promise)) <= defined


def test_links_lead_to_files_and_headings():
    found = [(page.name, *link) for page in PAGES for link in links(page)]
    assert found
    assert [link for link in found if not link[1].exists()] == []
    assert [link for link in found if link[2] and link[2] not in anchors(link[1])] == []


def test_the_readme_lists_every_page():
    assert set((ROOT / "docs").glob("*/*.md")) - {page for page, _ in links(ROOT / "README.md")} == set()


def test_the_generated_tables_are_current_and_complete():
    text = "".join(page.read_text() for page in reference_tables.FOLDER.glob("*.md"))
    assert text == reference_tables.filled(text), "run scripts/reference"
    # A new module of operations, or a new section of commands, needs a block on its page.
    assert sorted(re.findall(r"^\| `(\w+)\(", text, re.M)) == sorted(OPERATIONS.operations)
    assert [c.name for c in COMMANDS if f"` | {c.summary}." not in text] == []


def test_the_commands_that_are_shown_exist_with_those_options(monkeypatch, capsys):
    parse = CommandLine.parse
    monkeypatch.setattr(CommandLine, "parse", lambda line: (parse(line), line.exit(42)))
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    shown = re.findall(r"`dirac-wms ([a-z][^`]*)`", re.sub(r"```.*?```", "", text, flags=re.S))
    for block in re.findall(r"```(?:sh|console)\n(.*?)```", text, re.S):
        shown += re.findall(r"(?:^|[$&|] )dirac-wms ([a-z].*)", block, re.M)
    assert len(shown) > 100
    wrong = []
    for command in shown:
        try:
            words = shlex.split(command, comments=True)
            main(list(takewhile(lambda word: not re.fullmatch(r"2?[<>&|]+", word), words)))
        except SystemExit:
            continue
        # Prose may name a command without its arguments.
        if not re.search("arguments are required|needs one of", error := capsys.readouterr().err):
            wrong.append((command, error))
    assert wrong == []


def test_the_users_guide_has_clean_jdl():
    rows = re.findall(r"^\|.*\| `(\w+ = .*;)` \|$", (ROOT / "docs/users/guide.md").read_text(), re.M)
    assert len(rows) > 5
    for row in rows:
        assert jdl.parse(row if "Executable" in row else f"Executable = a; {row}").warnings == []


def test_the_sites_guide_has_valid_settings(tmp_path):
    (example,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/sites/guide.md").read_text(), re.S)
    (tmp_path / "agent.yaml").write_text(example)
    assert load_settings(tmp_path / "agent.yaml", (), None, None, None).ces[0].isolation.required
