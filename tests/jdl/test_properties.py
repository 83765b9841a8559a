"""What holds for any tree and any text."""

import contextlib
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dirac_wms import jdl
from dirac_wms.core.errors import JdlError, TooLarge
from dirac_wms.jdl import names
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.parser import parse_expression, parse_file
from dirac_wms.jdl.syntax.source import Source, Warnings

TEXT = st.text(
    st.characters(min_codepoint=1, codec="utf-8") | st.sampled_from("\"'\\\n\u00a0\u201c#07"), max_size=8
)
NAMES = st.sampled_from(["a", "other", "is", "TRUE", "a.b", "e5"]) | TEXT.filter(bool)
LEVELS = [[one for one, its in tree.PRECEDENCE.items() if its == level] for level in range(1, 11)]


def records(parts):
    entries = st.builds(tree.Entry, NAMES, parts, st.none())
    return st.builds(tree.Record, st.lists(entries, max_size=3).map(tuple))


@st.composite
def chains(draw, parts):
    operators = draw(st.lists(st.sampled_from(draw(st.sampled_from(LEVELS))), min_size=1, max_size=3))
    return tree.Chain(tuple(draw(parts) for _ in range(len(operators) + 1)), tuple(operators))


def branches(parts):
    several = st.lists(parts, max_size=3).map(tuple)
    return st.one_of(
        chains(parts),
        st.builds(tree.Chain, st.tuples(parts, parts), st.just(("?:",))),
        st.builds(tree.Unary, st.sampled_from("-+!~"), parts),
        st.builds(tree.Choice, parts, parts, parts),
        st.builds(tree.Select, parts, NAMES),
        st.builds(tree.Index, parts, parts),
        st.builds(tree.Call, st.just("strcat"), several),
        st.builds(tree.List, several),
        records(parts),
    )


LEAVES = st.one_of(
    st.builds(tree.literal, TEXT | st.booleans() | st.integers() | st.floats()),
    st.builds(tree.Name, NAMES),
    st.just(tree.Constant("undefined")),
)
TREES = st.recursive(LEAVES, branches, max_leaves=10)


@settings(max_examples=200)
@given(TREES)
def test_printing_and_rereading_an_expression_changes_nothing(node):
    assert parse_expression(tree.show(node)) == node


@given(
    records(TREES | st.builds(tree.Word, st.sampled_from(["a.sh", "/a/*", "-1", "4 GB", "%(A)s", "s://h/p"])))
)
def test_printing_and_rereading_a_file_changes_nothing(record):
    assert parse_file(Source("x", tree.show_file(record)), Warnings()) == record


ATOMS = [
    *("0", "1", "2", "3", "7", "2.5", ".5", "1e3", "true", "FALSE", "undefined", "error"),
    *("A", "my.A", "other.B", 'other["B"]', "Absent", '"a"', '"A"', r'"\t\"\\é\101"'),
]
FORMS = ["@ # @", "@ # @ # @", "@ # @ # @ # @", "- @", "! @", "~ @", "+ @", "(@)", "@ ? @ : @", "@ ?: (@)"]
FORMS += ["{@, @}[1]", "[x = @].x", "strcat(@, @)"]


def expression(random, depth):
    """Text with no more parentheses than chance gives, so that precedence matters."""
    if not depth or random.random() < 0.3:
        return random.choice(ATOMS)
    text = re.sub("#", lambda _: random.choice([*tree.PRECEDENCE, "is", "isnt"]), random.choice(FORMS))
    return re.sub("@", lambda _: expression(random, depth - 1), text)


@pytest.fixture(scope="module")
def library():
    pytest.importorskip("dirac_wms.jdl.classads.evaluation", reason="HTCondor's wheels are for Linux only")
    return pytest.importorskip("classad2")


@given(st.randoms(use_true_random=True))
def test_our_tree_evaluates_as_the_librarys_own_parse(library, random):
    ads = library.ClassAd("[A = 5]"), library.ClassAd("[B = 6]")
    for text in (expression(random, 3) for _ in range(30)):
        ours = tree.show(parse_expression(text))
        assert repr(library.ExprTree(ours).eval(*ads)) == repr(library.ExprTree(text).eval(*ads)), text


@given(TEXT)
def test_the_library_reads_our_strings(library, text):
    assert library.ExprTree(tree.show(tree.Text(text))).eval() == text


def use(text):
    """Does all that the client and the server do with a text."""
    try:
        description = jdl.parse(text, "x")
        for index in {0, (description.count or 1) // 2, (description.count or 1) - 1}:
            json.dumps(description.attributes(index), allow_nan=False)
            description.needs(index), description.payload(index, 1), description.retries(index)
            description.label(index, 1), description.label(None, 1)
        if description.merge:
            description.merge_payload(1), description.merge_needs()
        if (description.count or 1) < 100:
            list(description.local_inputs())
    except (JdlError, TooLarge) as refusal:
        assert re.match(r"x:\d+:\d+: ", refusal.message)


TOKENS = [
    *"[]{}();,=\"'\\#.-%$ \n",
    "//",
    "/*",
    "?:",
    "&&",
    "Executable",
    "Nodes",
    "a",
    "1",
    "1e",
    "0x",
    "\u201c",
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(TOKENS) | st.text(max_size=2), max_size=15).map("".join))
def test_no_text_causes_anything_but_a_refusal(text):
    use(text)
    use("Executable = a; X = " + text)


VALUES = [
    *("0", "1", "3", "-1", "0.5", "1e99", "true", "a", "%s", "%n", "%j", "$1", "_PARAM_", "root.a"),
    *("{}", "[]", "{a,b}", "{{a,b}}", "{{}}", "[a=[]]", "{[]}", '{""}', '"a" + 1', "other.A[0]"),
    *('""', '" "', '"%(A)s"', '"se"', '"production:1-3"', '"\'"', '"A=%n"', '"#alienfilename#"'),
]
KEYS = [
    *(known.name for known in names.ATTRIBUTES if not known.unhonoured),
    "Parameters.A",
    "ParameterStep.A",
    "a",
]
BASES = [
    "{}",
    "Parameters = {{x, {{}}, 2}}; Merge = true; {}",
    "Parameters = 3; {}",
    "Splittable = true; NbEvents = 9; CPUPerEvent = 900; {}",
    "Split = se; InputData = a; {}",
    "Nodes = [a = []; b = []]; {}",
    "a = 1; Nodes = {{[], [{}]}}",
]


@settings(max_examples=700)
@given(
    st.sampled_from(BASES),
    st.lists(st.tuples(st.sampled_from(KEYS), st.sampled_from(VALUES)), max_size=3),
)
def test_no_mix_of_attributes_causes_anything_but_a_refusal(base, entries):
    use("Executable = a;" + base.format("".join(f"{key} = {value};" for key, value in entries)))


@given(st.binary(max_size=30))
def test_no_bytes_cause_anything_but_a_refusal(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "bytes.jdl"
    path.write_bytes(data)
    with contextlib.suppress(JdlError):
        jdl.load(path)
