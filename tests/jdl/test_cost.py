import pytest

from dirac_wms.jdl.classads.cost import SMALL, is_small

DOUBLING = {f"a{n}": f"strcat(a{n + 1}, a{n + 1})" for n in range(15)} | {"a15": '"x"'}
LONG = f'"{"x" * (SMALL // 3)}"'


@pytest.mark.parametrize(
    ("text", "own", "other", "expected"),
    [
        ('other.Memory > Least && member("x", other.Tags)', {"least": "5"}, {"tags": '{"x"}'}, True),
        ("other.Memory > Memory", {"memory": "5"}, {"memory": "8"}, True),
        ("true", {"unread": 'regexp("a", "b")'}, {}, True),
        ('RegExp("a", other.Site)', {}, {}, False),
        ('stringList_regexpMember("a", "b")', {}, {}, False),
        ('eval("1")', {}, {}, False),
        ("R", {"r": 'regexpMember("a", {"b"})'}, {}, False),
        ('my["R"]', {"r": 'regexp("a", "b")'}, {}, False),
        ("R", {}, {"r": 'regexp("a", "b")'}, False),
        ("other.A", {"b": 'regexp("a", "b")'}, {"a": "target.B"}, False),
        ("other.A", {"b": "other.A"}, {"a": "other.B"}, False),
        ("a12", DOUBLING, {}, True),
        ("a0", DOUBLING, {}, False),
        ("size(other.L)", {}, {"l": LONG}, True),
        ("strcat(other.L, other.L, other.L)", {}, {"l": LONG}, False),
        ("string({" * 12 + '"\\""' + "})" * 12, {}, {}, False),
    ],
)
def test_only_what_is_sure_to_be_cheap_is_small(text, own, other, expected):
    assert is_small(own, other, [text]) is expected
