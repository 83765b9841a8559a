from fnmatch import fnmatchcase
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dirac_wms.core.logical_names import overlap, shared_folder

GLOBS = st.lists(st.sampled_from(["a", "b", "*", "?"]), min_size=1, max_size=3).map("".join)
WORDS = ["".join(letters) for size in range(1, 7) for letters in product("ab", repeat=size)]


@given(GLOBS, GLOBS)
def test_two_globs_overlap_if_some_name_matches_both(first, second):
    shared = any(fnmatchcase(word, first) and fnmatchcase(word, second) for word in WORDS)
    assert overlap(f"/d/{first}", f"/d/{second}") == shared


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("/d/", "/d/*/x", True),
        ("/d/", "/*", False),
        ("/d/**/o", "/d/*", True),
        ("/d/**/o", "/**/p", False),
        ("/d/*", "/d/*/*", False),
        ("/d/[0-4]*", "/d/5*", False),
        ("/d/[!0-4]*", "/d/5*", True),
        ("/d/[0-4]*", "/d/[4-9]", True),
    ],
)
def test_overlap_across_folders_and_sets(first, second, expected):
    assert overlap(first, second) == overlap(second, first) == expected


def test_the_shared_folder_ends_before_any_wildcard():
    assert (
        shared_folder(["/d/run1/a", "/d/run2/*"])
        == shared_folder(["/d/*/a"])
        == shared_folder(["/d/a"])
        == "/d/"
    )
