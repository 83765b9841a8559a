"""What the fuzzers have found. Their seeds run too, so that a change can't break a fuzzer unnoticed."""

import shutil
from pathlib import Path

import pytest

from dirac_wms.core.errors import NotFound
from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.merge import parts
from dirac_wms.storage.folder import FolderElement
from scripts.fuzzers.seeds import seeds
from tests.support.fuzzing import TARGETS

INPUTS = sorted(Path(__file__).with_name("inputs").glob("*/*"))


@pytest.mark.parametrize("path", INPUTS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_an_input_that_once_failed(path):
    TARGETS[path.parent.name](path.read_bytes())


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds(name):
    assert seeds(name)
    for seed in seeds(name):
        TARGETS[name](seed)


def test_a_merge_names_a_damaged_tar_file_as_its_cause(tmp_path):
    path = Path(__file__).with_name("inputs") / "archive/sparse-header-cut-short"
    with pytest.raises(Verdict, match="read the output of a lower merge"):
        list(parts.unpack(shutil.copy(path, tmp_path), str(tmp_path)))


@pytest.mark.parametrize(
    "path", ["x" * 256, "\U0001f600" * 255, f"{'(' * 500}/a"], ids=["file", "bytes", "folder"]
)
def test_a_name_too_long_for_the_disk_is_absent_and_no_outage(tmp_path, path):
    element = FolderElement("disk", tmp_path)
    with pytest.raises(NotFound):
        element.open(path)
    element.delete(path)
