import pytest
from hypothesis import given
from hypothesis import strategies as st

from dirac_wms.core import logical_names
from dirac_wms.core.campaigns.grouping import InputFile, group_files
from dirac_wms.core.campaigns.merging import MergeTree
from dirac_wms.core.errors import BadInput

places = st.frozensets(st.sampled_from("abc"), min_size=1)
known_or_missing = st.tuples(st.integers(0, 50), places) | st.just((None, frozenset()))


@given(st.lists(known_or_missing, max_size=60), st.integers(0, 7), st.integers(0, 100))
def test_subjobs_partition_their_files(drawn, most_files, most_bytes):
    files = {f"/{n:03}": InputFile(f"/{n:03}", *file) for n, file in enumerate(drawn)}
    groups = group_files(list(files.values()), most_files, most_bytes)
    assert sorted(name for group in groups for name in group) == list(files)
    for group in groups:
        assert group == sorted(group) != []
        assert not most_files or len(group) <= most_files
        assert not most_bytes or len(group) == 1 or sum(files[name].size or 0 for name in group) <= most_bytes
        assert frozenset("abc").intersection(*(files[name].elements or "abc" for name in group))


def test_files_in_one_place_keep_their_order_around_a_missing_one():
    files = [InputFile(str(n), *((None, frozenset()) if n == 3 else (1, frozenset("a")))) for n in range(7)]
    assert group_files(files, 3, 0) == [["0", "1", "2"], ["3", "4", "5"], ["6"]]


@given(st.integers(1, 300), st.sampled_from([0, 2, 3, 10, 1000]))
def test_the_final_merge_holds_each_subjob_once_and_in_order(leaves, fan_in):
    tree = MergeTree(leaves, fan_in)

    def below(position, above):
        assert list(tree.merges_above(position)) == above
        if position < leaves:
            return [position]
        assert 0 < len(tree.inputs(position)) <= (fan_in or leaves)
        return [leaf for source in tree.inputs(position) for leaf in below(source, [position, *above])]

    assert tree.total > leaves
    assert below(tree.total - 1, []) == list(range(leaves))


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("/d/*.root", ["/d/a.root"]),
        ("/d/*/?.root", ["/d/x/b.root"]),
        ("/d/**/*.root", ["/d/a.root", "/d/x/b.root"]),
        ("/d/", ["/d/a.root", "/d/x/b.root", "/d/A.ROOT"]),
    ],
)
def test_patterns(pattern, matched):
    names = ["/d/a.root", "/d/x/b.root", "/d/A.ROOT", "/data/c.root"]
    assert [name for name in names if logical_names.matches(pattern, name)] == matched


@pytest.mark.parametrize("name", ["a/b", "/a/../b", "/a/\n", "/a/*", "/a/", "/" + "é" * 500, ""])
def test_a_bad_logical_name_is_named(name):
    with pytest.raises(BadInput, match="the logical name"):
        logical_names.clean(name)
