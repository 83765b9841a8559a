"""Input beyond a limit is refused, and input at a limit works."""

import os
import tracemalloc

import pytest

from dirac_wms import jdl
from dirac_wms.core.errors import JdlError, TooLarge
from dirac_wms.core.limits import JDL_BYTES, JDL_NESTING, MB, SUBJOBS
from dirac_wms.jdl import fields


def job(text):
    return jdl.parse("Executable = a;" + text)


def test_the_size_of_text_is_counted_in_bytes():
    assert jdl.parse("Executable = a; #".ljust(JDL_BYTES)).count == 1
    with pytest.raises(TooLarge, match="16 MB"):
        job("#" + "é" * (JDL_BYTES // 2))


def test_a_large_file_is_refused_unread(tmp_path):
    (tmp_path / "a.jdl").touch()
    os.truncate(tmp_path / "a.jdl", JDL_BYTES + 1)
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge):
            jdl.load(tmp_path / "a.jdl")
        assert tracemalloc.get_traced_memory()[1] < MB
    finally:
        tracemalloc.stop()


def test_an_endless_file_is_refused():
    with pytest.raises(TooLarge):
        jdl.load("/dev/zero")


def test_node_files_count_each_time_they_are_named(tmp_path):
    (tmp_path / "a.jdl").write_text("Executable = a; #".ljust(6 * MB))
    (tmp_path / "top.jdl").write_text("Nodes = {[file = a.jdl], [file = a.jdl], [file = a.jdl]}")
    with pytest.raises(TooLarge):
        jdl.load(tmp_path / "top.jdl")


NESTINGS = [
    ("{", "}"),
    ("[a = ", "]"),
    ("( ", ")"),
    ("int( ", ")"),
    ("! ", ""),
    ("a ? b : ", ""),
    ("", " [0]"),
]


@pytest.mark.parametrize(("opener", "closer"), NESTINGS)
def test_nesting(opener, closer, tmp_path):
    word = "int(" * JDL_NESTING + "1" + ")" * JDL_NESTING if opener in ("{", "[a = ") else "1"
    (tmp_path / "a.jdl").write_text(
        f"Executable = $1; X = {opener * JDL_NESTING}{word}{closer * JDL_NESTING}"
    )
    assert "X" in jdl.load(tmp_path / "a.jdl").attributes(0)
    if word != "1":
        assert "X" in jdl.load(tmp_path / "a.jdl", args=["a"]).attributes(0)
    for depth in JDL_NESTING + 1, 20_000:
        with pytest.raises(JdlError, match="nested more than 100"):
            job(f"X = {opener * depth} 1 {closer * depth}")


def test_nesting_on_the_left_of_operators():
    with pytest.raises(JdlError, match="nested more than 100"):
        job("X = " + "( " * 80 + "1" + " * 1 + 1 < 1 == 1 & 1 ^ 1 | 1 && 1 || 1)" * 80)


@pytest.mark.parametrize(
    "form",
    [
        "Parameters = {}; ParameterStep = 1",
        'Parameters = {}; JobName = "_PARAM_"',
        'Split = "production:1-{}"',
        "Splittable = true; NbEvents = {}; EventsPerJob = 1",
    ],
)
def test_a_million_subjobs_are_not_expanded(form, monkeypatch):
    filled = []
    monkeypatch.setattr(fields, "render", lambda *given, real=fields.render: filled.append(1) or real(*given))
    description = job('InputSandbox = {x, "LFN:/%n"}; StdOutput = "o%n";' + form.format(SUBJOBS))
    assert description.count == SUBJOBS
    assert [one.key for one in description.local_inputs()] == ["x", "a"]
    assert description.needs(SUBJOBS - 1) is description.needs(0)
    assert 0 < len(filled) < 50
    with pytest.raises(TooLarge, match="the limit is 1000000"):
        job(form.format(SUBJOBS + 1))


def test_placeholders_cannot_multiply_the_text():
    with pytest.raises(TooLarge, match="placeholders filled"):
        job(f'Parameters = {{"{"x" * 100_000}"}}; Arguments = "{"%s" * 1000}"')


def test_dependencies_cannot_multiply_the_text():
    names = [f"n{index}" for index in range(1500)]
    side = ",".join(names)
    with pytest.raises(TooLarge):
        job(f"Nodes = [{' = [];'.join(names)} = []]; Dependencies = {{{{{{{side}}}, {{{side}}}}}}}")


def test_references_cannot_multiply_the_text():
    with pytest.raises(TooLarge):
        job(f'X = "{"x" * MB}"; Nodes = {{{"[Y = root.X]," * 100}}}')


def test_warnings_are_bounded():
    warnings = job("".join(f"x{index} = 1\n" for index in range(500))).warnings
    assert (len(warnings), warnings[-1]) == (101, "further warnings are left out")


DOUBLING = 'A0 = "xx";' + "".join(f"A{n + 1} = strcat(A{n}, my.A{n});" for n in range(40))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (DOUBLING + 'Requirements = my["A40"] == ""', "too large"),
        ("Rank = " + "strcat({" * 30 + '"x"' + "})" * 30, "too large"),
        ("Rank = size([a = 1; b = strcat(a, a)].b)", "record"),
        ("".join(f"A{n} = A{n + 1};" for n in range(500)) + "Rank = A0", "nested more than"),
        ("A = B; B = A; Rank = A", "defined by itself"),
        ("Requirements = " + " || ".join(["other.A"] * 400), "member"),
        ("Requirements = other.A > 99999999999999999999", "too large"),
        ('Requirements = eval("true")', "'eval' is unknown or not allowed"),
        ('X = userHome("root"); Requirements = X == "/root"', "'userHome' is unknown or not allowed"),
        ('Rank = userMap("a", "b")', "not allowed"),
        ('Rank = my[strcat("A", "1")]', "followed by an attribute's name"),
        ("Rank = other.other.A", "followed by an attribute's name"),
        ("Rank = parent.A", "means nothing here"),
    ],
    ids=lambda value: value[-30:],
)
def test_expressions_that_the_library_must_not_see(text, cause):
    with pytest.raises(JdlError, match=cause):
        job(text)


def test_a_change_cannot_reach_an_oversized_attribute():
    with pytest.raises(JdlError, match="too large"):
        job(DOUBLING).needs(0, {"Rank": "size(A40)"})
