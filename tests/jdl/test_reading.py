"""What real files look like, and what a wrong one is told."""

import codecs
import subprocess
import sys

import pytest

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput, JdlError

CLEAN = 'Executable = "a.sh";\nArguments = "x \'é y\'";\nOutputSandbox = {"a", "b"};\n'
EXPECTED = {"Executable": "a.sh", "Arguments": "x 'é y'", "OutputSandbox": ["a", "b"]}


def first(text):
    return jdl.parse('Executable = "a.sh";' + text).attributes(0)


def warnings(text):
    return jdl.parse('Executable = "a.sh";\n' + text).warnings


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        f"[{CLEAN}]",
        f"[{CLEAN}];\n",
        CLEAN.rstrip(";\n"),
        f"# it's \"one\n// two\n/* three;\n */ {CLEAN} # last",
        CLEAN.replace(";", "; # a = 1;").replace("=", "/**/=", 1),
        CLEAN.replace('"b"}', '"b",}'),
        CLEAN.replace(";", ";;"),
        CLEAN.replace("Executable", "EXECUTABLE").replace("OutputSandbox", "outputsandBox"),
        CLEAN.replace(" ", "\u00a0"),
        "Executable = \u201ca.sh\u201d;Arguments = \u201cx \u2018é y\u2019\u201d;\n"
        'OutputSandbox = {\u201ea\u201c, "b\u201d};',
        CLEAN.replace('"a.sh"', "a.sh// why\n").replace('"a", "b"', "a, b # why\n"),
        CLEAN.replace('"a.sh"', "'a.sh'"),
        CLEAN.replace('"a",', '"  \n  a",'),
    ],
)
def test_these_read_as_the_clean_file(text):
    description = jdl.parse(text)
    assert (description.attributes(0), description.warnings, description.text) == (EXPECTED, [], text)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(b"", name) for name in ("utf-8", "utf-8-sig", "latin-1", "utf-16", "utf-16-le", "utf-16-be", "utf-32")]
    + [(codecs.BOM_UTF16_BE, "utf-16-be")],
)
def test_encodings_and_line_ends(tmp_path, mark, encoding, newline):
    (tmp_path / "a.jdl").write_bytes(mark + ("# note\n" + CLEAN).replace("\n", newline).encode(encoding))
    description = jdl.load(tmp_path / "a.jdl")
    assert description.attributes(0) == jdl.parse(description.text).attributes(0) == EXPECTED


def test_windows_quotes(tmp_path):
    (tmp_path / "a.jdl").write_bytes(b"Executable = \x93a.sh\x94;")
    assert jdl.load(tmp_path / "a.jdl").payload(0, 1).executable == "a.sh"


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('"a#b//c/*d*/;]"', "a#b//c/*d*/;]"),
        (r'"\"q\" \\ \t \303\251"', '"q" \\ \t é'),
        (r'"^\d+\.\b(a)\1\?$"', r"^\d+\.\b(a)\1\?$"),
        ('"a \u201cb\u201d"', "a \u201cb\u201d"),
        ("gsiftp://host:2811//a/*.txt", "gsiftp://host:2811//a/*.txt"),
        ("../a-1.2/b", "../a-1.2/b"),
        ("-3", -3),
        ("2.5", 2.5),
        ("TRUE", True),
        ('{1, "a", {b}}', [1, "a", ["b"]]),
        ("[a = 1; b = x]", {"a": 1, "b": "x"}),
        ("other.A   +  1", "other.A + 1"),
    ],
)
def test_an_unknown_name_keeps_its_value(written, value):
    assert first(f"Zebra = {written};")["Zebra"] == value


def test_a_bare_word_is_taken_as_written():
    found = first("JobName = 007; JobGroup = JobName; Arguments = -l; InputSandbox = {/a/b.c, 1.10, true}")
    assert (found["JobName"], found["JobGroup"], found["Arguments"]) == ("007", "JobName", "-l")
    assert found["InputSandbox"] == ["/a/b.c", "1.10", "true"]


def test_a_line_break_in_a_list_item_is_dropped():
    assert first('InputData = {"/a b/ \n\n  c.tar"}')["InputData"] == ["/a b/c.tar"]


def test_a_repeated_name_warns_only_if_the_values_differ():
    assert warnings('Site = {"a"}; Sites = a;') == []
    assert first("CPUTime = 1; MaxCPUTime = 2;")["CPUTime"] == 2
    [warning] = warnings("CPUTime = 1;\nMaxCPUTime = 2;")
    assert warning.startswith("job.jdl:3:14: MaxCPUTime was already given another value")


def test_a_missing_semicolon_warns():
    description = jdl.parse(
        'Executable = a.sh\nRank = other.A + 1 # c\nSite = {"x"}\nJobName = "n"\nGPUs = 1'
    )
    assert list(description.attributes(0).values()) == ["a.sh", "other.A + 1", ["x"], "n", 1]
    assert description.warnings[0] == "job.jdl:1:18: a ';' is missing after Executable"
    assert len(description.warnings) == 4


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ('LogLevl = "o";', "did you mean LogLevel?"),
        ('MyProxyServer = "h";', "MyProxyServer has no effect"),
        ('Email = "a@example.org";', "Email has no effect"),
        ('Owner = "root";', "your token decides"),
        ("CPUPerEvent = 2; Splittable = false;", "no effect without Splittable"),
        ('SEList = "a"; OutputSE = "a";', "use OutputSE"),
        ('Type = "MC";', "JobType"),
    ],
)
def test_what_has_no_effect_warns(text, part):
    [warning] = warnings(text)
    assert warning.startswith("job.jdl:2:") and part in warning


def test_a_name_of_the_users_own_is_no_cause_for_a_warning():
    assert warnings('Seed = 1; Sample = "x"; Run = 3; Email = "";') == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "1:1: this job has no Executable"),
        ('Executable = "";', "1:14: Executable: it is empty"),
        ('Executable = "a;\nArguments = "b";', "1:14: this string is not closed on its line"),
        ('Executable = "a', "1:14: this string is never closed"),
        ("Executable = a; /* b", "1:17: this comment is never closed"),
        ("[Executable = a;\n", "1:17: expected an attribute's name or ']', but the text ends here"),
        ("[Executable = a] b", "1:18: expected the end, but found 'b'"),
        ("Executable = a b;", "1:16: expected ';' after the value of 'Executable'"),
        ('Executable: "a";', "1:11: expected '=' after 'Executable'"),
        ("Executable =\nJobName = a;", "1:13: 'Executable' has no value"),
        ('Executable = a;\r\n  Site = {"a" "b"};', "2:15: expected ',' or '}'"),
        ("Executable = a; Rank = (1 + ;", "1:29: expected a value"),
        ("Executable = {a, b};", "1:14: Executable: expected a single value"),
        ('Executable = "a" + "b";', "1:14: Executable: expected a plain value"),
        ('Executable = "a\0";', "1:16: this is not plain text"),
        ('Executable = "a\ud800";', "1:16: this is not plain text"),
        (r'Executable = "a\000";', "1:14: a string can't hold a NUL"),
        ("executable = a.sh\narguments = 1 2\nqueue 3\n", "3:1: this is an HTCondor submit file"),
        ("universe = vanilla\nexecutable = a.sh\n", "1:1: this is an HTCondor submit file"),
    ],
)
def test_a_refusal_gives_the_place_and_the_cause(text, message):
    with pytest.raises(JdlError) as refusal:
        jdl.parse(text, "x.jdl")
    assert refusal.value.message.startswith(f"x.jdl:{message}")


@pytest.mark.parametrize("name", ["absent.jdl", "."])
def test_an_unreadable_file(tmp_path, name):
    with pytest.raises(BadInput, match="can't read"):
        jdl.load(tmp_path / name)


def test_a_description_cannot_be_changed():
    description = jdl.parse("Executable = a; Email = b")
    description.warnings.clear()
    assert description.warnings
    with pytest.raises(AttributeError):
        description.count = 2


def test_reading_needs_only_the_standard_library():
    code = (
        "import sys; before = set(sys.modules); import dirac_wms.jdl\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["dirac_wms"]


def test_what_glidein_policies_read_is_no_misspelling():
    assert not warnings('MaxWallTime = 9; NormMaxWallTime = 5; DESIRED_Sites = "a"; ImageSize = 1;')
