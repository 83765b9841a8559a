"""Public JDL files, against what reference parsers read in them. The files are kept outside the project."""

import contextlib
import json

import pytest

from dirac_wms import jdl
from dirac_wms.core.errors import JdlError
from tests.support.needs import ROOT

CORPUS = ROOT.parent / "shared" / "jdl" / "corpus"
if not CORPUS.is_dir():
    pytest.skip(f"the corpus of public JDL files is not at {CORPUS}", allow_module_level=True)
ROWS = [json.loads(line) for line in (CORPUS / "expected.jsonl").read_text().splitlines()]


def assert_contains(found, expected):
    assert {
        name: found.get(name, value if not value else None) for name, value in expected.items()
    } == expected


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["file"])
def test_a_file_gives_the_reference_values(row):
    description = jdl.load(CORPUS / row["file"])
    assert description.count == row["jobs"]
    assert description.kind in (("production", "files") if row["kind"] == "split" else (row["kind"],))
    assert_contains(description.attributes(0), row.get("first_job") or row.get("nodes", [row["attrs"]])[0])
    for index, node in enumerate(row.get("nodes", [])):
        assert_contains(description.attributes(index), node)
    if "last_job" in row:
        assert_contains(description.attributes(row["jobs"] - 1), row["last_job"])
    if row["kind"] != "job":
        assert description.dialect == row["dialect"]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["file"])
def test_the_server_reads_the_same_jobs_from_the_text(row):
    loaded = jdl.load(
        CORPUS / row["file"], args=["1", "2", "3", "4", "5"] if row["dialect"] == "alien" else []
    )
    parsed = jdl.parse(loaded.text, dialect=loaded.dialect)
    assert not parsed.needs_args
    assert (parsed.kind, parsed.count) == (loaded.kind, loaded.count)
    assert list(parsed.local_inputs()) == list(loaded.local_inputs())
    for index in range(min(loaded.count or 1, 25)):
        assert json.dumps(parsed.attributes(index)) == json.dumps(loaded.attributes(index))
        assert parsed.needs(index) == loaded.needs(index)
        assert parsed.payload(index, 7) == loaded.payload(index, 7)


@pytest.mark.parametrize("path", sorted(CORPUS.glob("*-invalid/*")), ids=lambda path: path.name)
def test_an_invalid_file_is_refused_with_a_position(path):
    with pytest.raises(JdlError, match=rf"{path.name}:\d+:\d+: "):
        jdl.load(path)


@pytest.mark.parametrize("path", sorted(CORPUS.glob("*-templates/*")), ids=lambda path: path.name)
def test_a_template_causes_nothing_but_a_refusal(path):
    with contextlib.suppress(JdlError):
        assert jdl.load(path).attributes(0)["Executable"]
