"""Dialects, parameters and AliEn's splits."""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput, JdlError


def job(text, dialect=None):
    return jdl.parse('Executable = "a.sh";' + text, dialect=dialect)


def lines(description):
    return [" ".join(description.payload(index, 70 + index).arguments) for index in range(description.count)]


@pytest.mark.parametrize(
    ("text", "dialect", "count"),
    [
        ("", "dirac", 10),
        ('Arguments = "_PARAM_"', "glite", 5),
        ("# _PARAM_", "dirac", 10),
        ('JobType = "Parametric"', "glite", 5),
        ('JobType = "Parametric"; Arguments = "%s"', "dirac", 10),
        ('VirtualOrganisation = "vo"', "glite", 5),
        ('VirtualOrganization = "vo"', "dirac", 10),
        ("ShallowRetryCount = 1", "glite", 5),
        ('WholeNodes = true; Arguments = "%s"', "dirac", 10),
        ("TTL = 5", "alien", 10),
        ('Packages = "ROOT"', "alien", 10),
    ],
)
def test_the_dialect_decides_the_count(text, dialect, count):
    text = "Parameters = 10; ParameterStart = 1; ParameterStep = 2;" + text
    assert (job(text).dialect, job(text).count) == (dialect, count)
    assert (job(text, "dirac").count, job(text, "gLite").count) == (10, 5)


def test_an_unknown_dialect():
    with pytest.raises(BadInput, match="dirac, glite, alien"):
        job("", "condor")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('Parameters = {"a", 007, x.y}; Arguments = "%s-%n-%j"', ["a-0-70", "007-1-71", "x.y-2-72"]),
        ('Parameters = 3; ParameterStep = 1; ParameterFactor = 2; Arguments = "%s"', ["1", "3", "7"]),
        (
            'Parameters = 3; ParameterStart = 0.1; ParameterStep = 0.1; Arguments = "%s"',
            ["0.1", "0.2", "0.3"],
        ),
        ('Parameters = 3; ParameterFactor = 0.1; Arguments = "%s"', ["1", "0.1", "0.01"]),
        (
            'Parameters = 2; ParameterStep.A = -2; Parameters.B = {x, y}; Arguments = "%(A)s%(b)s"',
            ["1x", "-1y"],
        ),
        ('Parameters = {{a, b}, {}}; Arguments = "i=%s"', ["i={a,b}", "i={}"]),
        ('Parameters = {"%n"}; Arguments = "%s %%s %%n %%j %%d 5%"', ["%n %s %n %j %%d 5%"]),
        ('Arguments = "+%s %n %j %%j %%s"', ["+%s %n 70 %j %%s"]),
        ('Parameters = [a = 1]; Arguments = "%s"', ["%s"]),
        ('Parameters = 3; Arguments = "_PARAM_ %j %n"', ["0 70 %n", "1 71 %n", "2 72 %n"]),
        (
            'Parameters = {a, b, c, d}; ParameterStart = 1; ParameterStep = 2; Arguments = "_PARAM_"',
            ["b", "d"],
        ),
        (
            'Split = "production:9-10"; Arguments = a; '
            'SplitArguments = {"#alien_counter# #alien_counter_03i# %n"}',
            ["a 9 009 0", "a 10 010 1"],
        ),
    ],
)
def test_placeholders(text, expected):
    assert lines(job(text)) == expected


@given(st.integers(-9, 9), st.integers(-3, 3), st.integers(-9, 9), st.sampled_from([1, 2]))
def test_each_value_is_the_last_times_the_factor_plus_the_step(start, factor, step, divisor):
    terms = f"ParameterStart = {start}; ParameterFactor = {factor / divisor}; ParameterStep = {step}"
    value = Fraction(start)
    for line in lines(job(f'Parameters = 8; Arguments = "%s"; {terms}')):
        assert Fraction(line) == value
        value = value * factor / divisor + step


def test_the_index_is_padded_and_the_parent_keeps_its_pattern():
    description = job('Parameters = 11; JobName = "%j_%n"; RetryCount = %n')
    assert [description.label(index, 5).name for index in (0, 10, None)] == ["5_00", "5_10", "5_%n"]
    assert description.retries(7).payload == 7
    with pytest.raises(IndexError):
        description.payload(11, 5)


def test_a_list_is_spliced_into_a_list():
    description = job('Parameters = {{"/a", "/b"}}; InputData = %s; InputSandbox = {x, "%s"}; Mine = {0, %s}')
    assert description.payload(0, 1).input_data == ("/a", "/b")
    assert description.payload(0, 1).input_sandbox == ("x", "/a", "/b")
    assert description.attributes(0)["Mine"] == [0, "/a", "/b"]


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ('Parameters = 3; Arguments = "%s"', "the same for every job"),
        ('Parameters = 3; Arguments = "%(Typo)s"', "nothing fills %(Typo)s"),
        ('Parameters.A = {1}; Arguments = "%s"', "every sequence has a name"),
        ("Parameters = {1}; ParameterStep = 1", "no effect on a list"),
    ],
)
def test_warnings(text, part):
    [warning] = job(text).warnings
    assert part in warning


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Parameters = 0", "whole number from 1"),
        ("Parameters = {}", "makes no subjobs"),
        ("Parameters = 3; Parameters.B = {1, 2}", "equally long"),
        ("Parameters = 3; ParameterStart = x", "not a number"),
        ("Parameters = 100000; ParameterFactor = 2", "digits"),
        ('JobType = "Parametric"', "needs Parameters"),
        ('Parameters = 3; ParameterStep = 0; Arguments = "_PARAM_"', "whole number from 1"),
        ('Parameters = 3; ParameterStart = 3; Arguments = "_PARAM_"', "makes no subjobs"),
        ("Parameters = 12; Priority = %n", "in subjob 11"),
        ('Splittable = true; Split = "production:1-2"', "can't be combined"),
        ('Split = "production:5-4"', "makes no subjobs"),
        ('Split = "production"', "expected a range"),
        ('Split = "moon"', "can't split by"),
        ("FilesPerJob = 2", "needs InputData"),
    ],
)
def test_refusals(text, cause):
    with pytest.raises(JdlError, match=cause):
        job(text)


def test_one_wrong_subjob_is_refused_when_it_is_reached():
    description = job('Parameters = {"a", "../b", "c"}; StdOutput = "%s"')
    assert description.payload(2, 1).stdout == "c"
    with pytest.raises(JdlError, match=r"StdOutput: .* outside .*subjob 1"):
        description.payload(1, 1)


def test_only_what_matching_sees_sets_subjobs_apart():
    common = "Parameters = {1, 2, 1}; Seed = %n; Size = %s; Wanted = Size * 2; Arguments = %n;"
    same = job(common + "Requirements = other.Seed > 0")
    assert same.needs(0) is same.needs(1)
    apart = job(common + "Requirements = other.Size > my.wanted")
    assert apart.needs(1).attributes == (("Size", "2"), ("Wanted", "Size * 2"))
    assert apart.needs(0) == apart.needs(2) != apart.needs(1)
    assert job(common + 'Memory = "%sGB"').needs(1).memory_mb == 2048


def test_a_value_in_an_expression_is_never_code():
    description = job(r'Parameters = {"a\" || true", "-1"}; Requirements = other.A == "%s" && other.B == %s')
    assert description.needs(0).requirements == r'other.A == "a\" || true" && other.B == "a\" || true"'
    assert description.needs(1).requirements == 'other.A == "-1" && other.B == -1'
    assert job("Parameters = 3; Rank = other.A * _PARAM_").needs(2).rank == "other.A * 2"


def test_each_local_input_comes_once():
    description = jdl.parse(
        'Executable = "%s.sh"; Parameters = {a, b, a}; InputSandbox = {x, "%s.in", "LFN:/%n"}'
    )
    assert [one.key for one in description.local_inputs()] == ["x", "a.in", "b.in", "a.sh", "b.sh"]


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ('OutputPath = "/g/"; OutputData = "o"', "/g/000001"),
        ('OutputPath = "/g"; OutputData = {"o%n", "log"}', "/g/000001"),
        ('OutputPath = "/g"; OutputData = "o%s"', "/g/000001"),
        ('OutputPath = "/g"; OutputData = "o%n"', "/g"),
        ('OutputPath = "/g/%n"; OutputData = "o"', "/g/1"),
        ('OutputData = "o"', "/000001"),
    ],
)
def test_subjobs_that_would_share_a_name_get_a_subfolder(text, path):
    payload = job("Parameters = {a, a};" + text).payload(1, 9)
    assert f"{payload.output_path.rstrip('/')}/{payload.output_subfolder}".rstrip("/") == path


@pytest.mark.parametrize(
    ("text", "files", "size"),
    [
        ('Split = "file"', 1, 0),
        ('Split = "se"', 0, 0),
        ('Split = "SE"; SplitMaxInputFileNumber = "15"', 15, 0),
        ('FilesPerJob = 3; BytesPerJob = "2kB"', 3, 2048),
    ],
)
def test_a_split_by_files(text, files, size):
    description = job('InputData = {"LFN:/d/*"};' + text)
    assert (description.kind, description.count) == ("files", None)
    assert description.file_split == (("/d/*",), files, size, "", False, 0)


def test_the_server_gives_each_subjob_its_files():
    line = "%n #alienfilename# #alienfilename/.root//# #alienallfulldir# #aliendir#"
    description = job(f'Split = "se"; InputData = "/d/*"; SplitArguments = "{line}"')
    assert description.attributes(0)["Arguments"] == "0" + line[2:]
    payload = description.resized(12).payload(3, 9, ["/d/a.root", "/d/$b"])
    assert payload.arguments == ("03", "a.root", "a", "/d/a.root,/d/$b", "d")
    assert payload.input_data == ("/d/a.root", "/d/$b")


ALIEN = """
Executable = "$1.sh"; TTL = $2; Split = "production:1-$2"; SplitArguments = "#alien_counter# $3 '$3' $2";
"""


def test_unfilled_arguments():
    description = jdl.parse(ALIEN)
    assert (description.needs_args, description.count) == (True, None)
    assert description.attributes(0)["WallTime"] == "$2"
    assert not job("Arguments = \"-c 'echo $1'\"").needs_args


def test_filled_arguments_are_text(tmp_path):
    (tmp_path / "a.jdl").write_text(ALIEN)
    loaded = jdl.load(tmp_path / "a.jdl", args=["run", "4", "\"; $1 it's"])
    for description in loaded, jdl.parse(loaded.text, dialect=loaded.dialect):
        assert (description.needs_args, description.count, description.needs(0).wall_seconds) == (False, 4, 4)
        payload = description.payload(1, 9)
        assert payload.executable == "run.sh"
        assert payload.arguments == ("2", '";', "$1", "it's", "\"; $1 it's", "4")
    with pytest.raises(JdlError, match=r"\$3 has no value"):
        jdl.load(tmp_path / "a.jdl", args=["run", "4"])
