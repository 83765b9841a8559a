import pytest

from dirac_wms.core.errors import BadInput
from dirac_wms.core.metadata import checked, is_same, read_value, show_value

TEXTS = [
    "007",
    "1e",
    "1e5",
    "1.10",
    "+1",
    "-0",
    "-0.0",
    "1_000",
    " 1",
    "1.",
    "nan",
    "inf",
    "1e+999",
    "٣",
    "",
    '"',
]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, text) for text in (*TEXTS, str(2**63), "9" * 5000, "0.1000000000000000055")),
        *((str(number), number) for number in (0, -3, 2**63 - 1, -(2**63), 13.6, 1.0, 1e-5, 1e22)),
        ("0.00001", 1e-5),
        ("True", True),
        ("false", False),
        ('"12"', "12"),
        ('"true"', "true"),
        (r'"a\"b\\"', 'a"b\\'),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_typed_value_is_a_number_only_if_it_is_written_plainly(text, value):
    assert is_same(read_value(text), value)
    assert is_same(read_value(show_value(value)), value)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"my key": 1}, "'my key' must be letters"),
        ({"2x": 1}, "can't start with a digit"),
        ({"Run\n": 1}, "must be letters"),
        ({"k" * 65: 1}, "longer than 64"),
        ({"Undefined": 1}, "a word of the query language"),
        ({"Run": 1, "RUN": 1}, "RUN is given twice"),
        ({"Run": 2**63}, "Run doesn't fit in 64 bits"),
        ({"E": float("nan")}, "E is not a finite number"),
        ({"Tag": "x" * 256}, "Tag is longer than 255"),
        ({"Tag": "a\0"}, "Tag has a control character"),
        ({"Tag": "\ud800"}, "can't be printed"),
        ({"Runs": [1]}, "and not a list"),
        ({f"k{n}": n for n in range(101)}, "at most 100 metadata keys"),
    ],
)
def test_what_no_file_can_have_is_refused_by_name(given, message):
    with pytest.raises(BadInput, match=message):
        checked(given)
