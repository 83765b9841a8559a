"""Queries, and the attributes for metadata."""

import re

import pytest

from dirac_wms import jdl
from dirac_wms.client.jdl_writer import placeholder, write_jdl
from dirac_wms.core.errors import BadInput
from dirac_wms.jdl.classads.metadata_query import parse_query

WRITES = 'Executable = a; OutputData = "o"; '


def typed(pairs):
    return {key: (type(value), value) for key, value in dict(pairs).items()}


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ('regexp("a", Tag)', "the function 'regexp'"),
        ("Run + 1 > 3", "the operator + in 'Run + 1'"),
        ("Run & 1", "the operator &"),
        ("Quality == OK", 'OK is none: text needs "quotes"'),
        ("1 < Run < 5", "several comparisons in a row"),
        ("Run == undefined", "write isUndefined(Key)"),
        ("Run = 3", "to compare, write =="),
        ("other.Run == 3", "'other.Run' is not a key"),
        ("Run > 1 ? A : B", "is not a comparison"),
        ("true", "'true' is not a comparison"),
        ("member(Run, 3)", "must be like member(Run, {1, 2})"),
        ("Run == %s", "'%s' is not a constant"),
        ("'a b' == 1", "the metadata key 'a b'"),
        ("Run >", "is not an expression"),
        ("Run == 9223372036854775808", "is too large"),
        (" || ".join(["Run == 1"] * 51), "more than 50 comparisons"),
        (f"member(Run, {{{'1,' * 1001}}})", "more than 1,000 constants"),
        ("A && (B || (" * 4 + "C" + "))" * 4, "more than 6 deep"),
        ("(" * 5000, "nested more than"),
        ("A" + " " * 20_000, "more than 20,000 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_what_a_query_cannot_have_is_refused_by_name(query, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        parse_query(query)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('InputData = "/d/"; InputDataQuery = size(Tag) > 1', "InputDataQuery: the function 'size'"),
        ('InputData = "/d/"; Parameters = 2; InputDataQuery = Run + %s', "InputDataQuery: the operator +"),
        ('InputData = "/d/"; FilesPerJob = 1; InputDataQuery = Run == %n', "can have no placeholder"),
        ("InputDataQuery = Run > 1", "InputDataQuery has no effect without InputData"),
        ("InheritMetadata = true", "InheritMetadata has no effect without InputData"),
        ('OutputData = ""; OutputMetadata = [A = 1]', "no effect without OutputData or MergeOutputData"),
        ('InputData = "/d/"; InheritMetadata = {"a b"}', "InheritMetadata: the metadata key 'a b'"),
        ('OutputMetadata = "Run=1"', "expected a record"),
        ("OutputMetadata = [A = {1}]", "A must be a number, a boolean or text"),
        ("OutputMetadata = [A = 1; a = 2]", "a is given twice"),
        ("OutputMetadata = [A = undefined]", "A can't be undefined"),
        ("OutputMetadata = [A = 9223372036854775808]", "doesn't fit in 64 bits"),
        ('OutputMetadata = [A = "%(Seed)s"]', "nothing fills %(Seed)s"),
        (f'Parameters = {{"a", "{"x" * 256}"}}; OutputMetadata = [A = "%s"]', "255 characters (in subjob 1)"),
    ],
    ids=lambda text: text[:40],
)
def test_a_wrong_attribute_is_refused(text, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        jdl.parse(WRITES * ("OutputData =" not in text) + f"Executable = a; {text}").require_no_refusal()


def test_quotes_decide_whether_a_filled_value_is_text():
    record = "[Run = 1003; Low = -9223372036854775808; E = 1.50; Q = OK; Good = true; "
    record += 'Part = "%n"; Mass = %s; At = r_%j]'
    description = jdl.parse(f"{WRITES} Parameters = {{125, 200}}; OutputMetadata = {record}")
    expected = {"Run": 1003, "Low": -(2**63), "E": 1.5, "Q": "OK", "Good": True}
    assert typed(description.payload(1, 7).output_metadata) == typed(
        expected | {"Part": "1", "Mass": 200, "At": "r_7"}
    )


def test_a_parameter_fills_a_query_as_a_value_and_never_as_code():
    text = 'InputData = "/d/"; Parameters = {7, "1 || A"}; InputDataQuery = Run == %s'
    queries = [jdl.parse(WRITES + text).payload(index, 1).input_query for index in (0, 1)]
    assert queries == ["Run == 7", 'Run == "1 || A"']


def test_python_values_keep_their_types():
    given = {"Run": 2**63 - 1, "E": 1e-300, "Tag": "007 %n", "Good": False, "Lifetime": "%n"}
    attributes = {"Executable": "a", "OutputData": "o", "Parameters": [125]}
    text = write_jdl(attributes | {"OutputMetadata": given | {"M": placeholder(), "N": f"m{placeholder()}"}})
    assert typed(jdl.parse(text).payload(0, 1).output_metadata) == typed(given | {"M": 125, "N": "m125"})


def test_a_merge_has_only_what_holds_for_all_its_nodes():
    text = """Merge = true; MergeOutputData = "o"; OutputMetadata = [A = 1; B = 2];
        Nodes = {[NodeName = x], [NodeName = y; OutputMetadata = [A = 1; B = 3]]}"""
    assert jdl.parse(WRITES + text).merge_payload(1).output_metadata == (("A", 1),)


def test_a_job_of_the_first_edition_keeps_these_names_as_its_own():
    text = 'InputData = "/d/"; InputDataQuery = "anything at all"; OutputMetadata = 3; InheritMetadata = true'
    payload = jdl.parse(WRITES + text, edition=1).payload(0, 1)
    assert (payload.input_query, payload.output_metadata, payload.inherits_metadata) == ("", (), False)
