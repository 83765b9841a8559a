import glob
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dirac_wms.wire import globs
from dirac_wms.wire.errors import ArchiveTooLarge
from dirac_wms.wire.globs import depths_matched, find

NAMES = ["a/b/x.root", "a/b/a/y", "a/.h/x.root", "a/x.root", "b/[a]", ".h/a/x.root", ".x.root", "x.root"]
STEPS = st.lists(
    st.sampled_from(["a", "b", "*", "**", "*.root", ".*", "?", "[ab]", "x.root"]), min_size=1, max_size=4
)


class Stop(Exception):
    pass


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def found(pattern, folder):
    return [os.path.relpath(path, folder) for path in find(pattern, str(folder))]


def doubling(folder, levels):
    """Each level has two links to the next, so there are 2**levels ways to the last."""
    for level in range(levels):
        (folder / f"{level:02}").mkdir()
        for name in "lr":
            (folder / f"{level:02}/{name}").symlink_to(f"../{level + 1:02}")
    touch(folder, f"{levels}/x.root")


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    touch(folder := tmp_path_factory.mktemp("tree"), *NAMES)
    return folder


@given(STEPS)
def test_without_links_it_finds_what_pythons_glob_does(tree, steps):
    pattern = "/".join(steps)
    paths = filter(os.path.exists, glob.glob(f"{tree}/{pattern}", recursive=True))
    expected = {os.path.relpath(path, tree) for path in paths}
    assert set(found(pattern, tree)) == expected
    if steps[-1] != "**":
        matched = {name for name in NAMES if name.count("/") + 1 in depths_matched(steps, name.split("/"))}
        assert matched == expected.intersection(NAMES)


def test_each_folder_is_entered_once_and_under_its_own_name(tmp_path):
    touch(tmp_path, "job/run1/h.root", "elsewhere/e.root", "neighbour/n.root")
    links = {"run1/top": "..", "run1/again": "..", "latest": "run1", "up": "..", "all": "/", "self": "self"}
    for name, target in {**links, "out": "../elsewhere", "out2": "../elsewhere"}.items():
        (tmp_path / "job" / name).symlink_to(target)
    assert found("**/*.root", tmp_path / "job") == ["out/e.root", "run1/h.root"]


def test_links_that_double_at_each_level_cost_nothing(tmp_path):
    doubling(tmp_path, 30)
    assert found("**/*.root", tmp_path) == ["30/x.root"]
    assert len(found("00/**/*.root", tmp_path)) == 1


def test_many_double_stars_cost_no_more_than_their_number(tmp_path):
    touch(tmp_path, name := "a/" * 40 + "x")
    assert found("**/a/" * 20 + "**/x", tmp_path) == [name]
    assert depths_matched(("**/a/" * 20 + "**/y").split("/"), name.split("/")) == set()


def test_a_search_ends_at_its_limit_or_when_it_is_stopped(tmp_path, monkeypatch):
    def stop():
        raise Stop

    doubling(tmp_path, 30)
    with pytest.raises(Stop):
        find("*/" * 30 + "x.root", str(tmp_path), stop)
    monkeypatch.setattr(globs, "MAX_NAMES", 10_000)
    with pytest.raises(ArchiveTooLarge, match="too many"):
        find("*/" * 30 + "x.root", str(tmp_path))
