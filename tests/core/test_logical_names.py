from fnmatch import fnmatchcase
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dirac_wms.core.logical_names import matches, overlap, shared_folder

GLOBS = st.lists(st.sampled_from(["a", "b", "*", "?"]), min_size=1, max_size=3).map("".join)
SYMBOLS = st.sampled_from(["a", "b", ".", "*", "?", "[ab]", "[!a]", "[", "]", "[b-a]"])
PARTS = st.just("**") | st.lists(SYMBOLS, min_size=1, max_size=5).map("".join)
WORDS = ["".join(letters) for size in range(1, 7) for letters in product("ab", repeat=size)]


def by_fnmatch(steps, parts):
    """Tries every way. A final `**` needs a part."""
    if not (steps and parts):
        return not (steps or parts)
    if steps[0] == "**":
        return len(steps) == 1 or any(by_fnmatch(steps[1:], parts[n:]) for n in range(len(parts)))
    return fnmatchcase(parts[0], steps[0]) and by_fnmatch(steps[1:], parts[1:])


NAMES = [list(parts) for n in (1, 2, 3) for parts in product(["a", "b", "ab", "aba", "a.b", "[a]"], repeat=n)]


@given(st.lists(PARTS, min_size=1, max_size=4))
def test_a_pattern_matches_what_fnmatch_does_part_by_part(steps):
    for parts in NAMES:
        assert matches("/" + "/".join(steps), "/" + "/".join(parts)) == by_fnmatch(steps, parts), parts


@given(st.lists(PARTS, min_size=1, max_size=3), st.lists(PARTS, min_size=1, max_size=3))
def test_patterns_that_share_a_match_overlap(first, second):
    if any(by_fnmatch(first, parts) and by_fnmatch(second, parts) for parts in NAMES):
        assert overlap("/" + "/".join(first), "/" + "/".join(second))


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("/" + "*a" * 100 + "*b", "/" + "a" * 254),
        ("/**/a" * 150 + "/**/b", "/a" * 450),
        ("/**/*a*a" * 90 + "b", "/aaa" * 240),
    ],
    ids=["stars", "folders", "both"],
)
def test_many_stars_are_not_tried_in_every_way(pattern, name):
    assert not matches(pattern, name)
    assert matches(pattern, name[:-1] + "b")
    assert not overlap(pattern, name + "*c")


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
