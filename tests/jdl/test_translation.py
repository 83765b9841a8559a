"""DIRAC's, gLite's and AliEn's attributes mean what they mean there."""

from urllib.parse import quote

import pytest

from dirac_wms import jdl
from dirac_wms.client import Job
from dirac_wms.core.errors import JdlError, TooLarge
from dirac_wms.core.spec import Payload, Step
from dirac_wms.jdl.classads.evaluation import JobAd, ResourceAd


def job(text, **options):
    description = jdl.parse(f'Executable = "a.sh";{text}', **options)
    assert not description.refusals
    return description


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('ExecutionEnvironment = {"V=a%20b%3Dc"}', {"environment": (("V", "a b=c"),)}),
        ('ExecutionEnvironment = "A=1, B=%25j"', {"environment": (("A", "1"), ("B", "%j"))}),
        ('ExecutionEnvironment = "A=1,2"', {"environment": (("A", "1,2"),)}),
        ('Environment = "V=a%20b,W=c"', {"environment": (("V", "a%20b,W=c"),)}),
        ('OutputSandbox = "std.out, std.err"', {"output_sandbox": ("std.out", "std.err")}),
        ('OutputSandbox = "r[1,2].txt,b"', {"output_sandbox": ("r[1,2].txt", "b")}),
        ('OutputSandbox = {"a, b"}', {"output_sandbox": ("a, b",)}),
        ('OutputData = "a;b, c"', {"output_data": ("a", "b", "c")}),
        ('InputData = "LF:/a,nodownload, /b"', {"input_data": ("/a", "/b")}),
        ('InputSandbox = "a, b"', {"input_sandbox": ("a", "b"), "unpack": ("a", "b")}),
        ("InputSandbox = a.tar; UnpackInputSandbox = false", {"input_sandbox": ("a.tar",)}),
        ("InputSandbox = a.tar; VirtualOrganisation = vo", {"input_sandbox": ("a.tar",)}),
        ('OutputFile = {"h.root"}; OutputSandbox = a', {"output_sandbox": ("a", "h.root")}),
        ('Output = {"a,*.b"}; OutputDir = "/vo/d"', {"output_data": ("a", "*.b"), "output_path": "/vo/d"}),
        ('OutputFile = "a@A::B::SE,noarchive"', {"output_data": ("a",), "output_se": ("A::B::SE",)}),
        ('OutputFile = "stdout"', {"output_sandbox": ("stdout",), "stdout": "stdout"}),
        ('Output = "mine"; CustomAttributes = "Output"', {}),
        (
            'JDLVariables = {"Run", "Cuts", "Absent"}; Run = 7; Cuts = {"a", "%j"}; Environment = "A=1"',
            {"environment": (("A", "1"), ("ALIEN_JDL_RUN", "7"), ("ALIEN_JDL_CUTS", "a##9"))},
        ),
        (
            'InputSandboxBaseURI = "gsiftp://h/d/"; InputSandbox = {"a", "file:///b", "root://x/c"}',
            {"input_sandbox": ("/b",), "remote_inputs": ("gsiftp://h/d/a", "root://x/c")},
        ),
        ('InputSandboxBaseURI = "file:///d"; InputSandbox = "*.c"', {"input_sandbox": ("/d/*.c",)}),
        (
            'Prologue = p; PrologueArguments = "a %j"; ValidationCommand = v',
            {"steps": (Step("Prologue", "p", ("a", "9")), Step("ValidationCommand", "v"))},
        ),
    ],
)
def test_payload(text, expected):
    assert job(text).payload(0, 9) == Payload("a.sh", **expected)


def test_a_value_that_no_variable_can_hold_is_an_error():
    with pytest.raises(JdlError, match="NUL"):
        job('ExecutionEnvironment = "A=%00"')


def test_a_file_in_the_form_that_diracs_job_class_writes():
    value = "a b=c,d;50%s"
    description = job(
        f"""ExecutionEnvironment = {{ V={quote(value)} }}; JobName = my job 1; LogLevel = INFO;
        GridCE = ce1.cern.ch; Site = LCG.CERN.ch; MinNumberOfProcessors = 2; MaxNumberOfProcessors = 4;
        MinRAM = 1000; MaxRAM = 4000; InputDataPolicy = DIRAC.Client.Download; JobConfigArgs = x.cfg;
        Parameters = 2; Parameters.InputData = {{ {{/vo/a, /vo/b}}, {{/vo/c}} }}; InputData = %(InputData)s;
        Parameters.FirstEvent = {{ 0, 100 }}; FirstEvent = %(FirstEvent)s; Arguments = "%(FirstEvent)s";"""
    )
    needs, payload = description.needs(1), description.payload(1, 1)
    assert (needs.cores, needs.memory_mb, needs.ce_name) == (2, 4000, "LCG.CERN.ch/ce1.cern.ch")
    assert (payload.environment, payload.input_data) == ((("V", value),), ("/vo/c",))
    assert (payload.arguments, description.label(1, 1).name) == (("100",), "my job 1")


def test_min_ram_chooses_the_node_and_limits_nothing():
    needs = job("MinRAM = 2000; Requirements = other.Fast").needs(0)
    nodes = [{"Memory": 1999, "Fast": True}, {"Memory": 2000, "Fast": True}, {"Memory": 2000, "Fast": False}]
    assert [JobAd(needs, {}).accepts(ResourceAd(node, {})) for node in nodes] == [False, True, False]
    assert needs.memory_mb == 0


def test_a_node_is_translated_with_what_it_inherits():
    description = job(
        """OutputFile = h; OutputSandbox = "a, b"; InputSandboxBaseURI = "root://x/d"; InputSandbox = i;
        Nodes = {[JobName = same], [OutputDir = "/vo/d"], [OutputSandbox = c; Epilogue = e;
            InputSandbox = {root.InputSandbox, j, root.nodes.Node_0.description.OutputSandbox[2]}]}"""
    )
    same, stored, own = (description.payload(index, 1) for index in range(3))
    assert (same.output_sandbox, same.output_data) == (("a", "b", "h"), ())
    assert (stored.output_sandbox, stored.output_data) == (("a", "b"), ("h",))
    assert (own.output_sandbox, own.remote_inputs) == (("c", "h"), ("root://x/d/i", "root://x/d/j"))
    assert own.node_inputs == ((0, "h"),)
    assert [description.needs(index).pilot_level for index in range(3)] == [0, 0, 2]
    assert [entry.key for entry in description.local_inputs()] == ["a.sh", "e"]


def test_a_node_exports_its_own_value():
    description = job("JDLVariables = Run; Run = 1; Nodes = {[JobName = a], [Run = 2]}")
    values = [dict(description.payload(index, 1).environment)["ALIEN_JDL_RUN"] for index in range(2)]
    assert values == ["1", "2"]


def test_what_nodes_multiply_is_bounded():
    nodes = ",".join(["[Environment = {}]"] * 100)
    with pytest.raises(TooLarge):
        job(f'JDLVariables = Big; Big = "{"x" * 1_000_000}"; Nodes = {{{nodes}}}')


def test_a_merge_takes_the_outputs_and_not_the_steps():
    description = job("Parameters = 2; Merge = true; OutputFile = h; Prologue = p; InputDataList = l")
    merge = description.merge_payload(1)
    assert (merge.output_sandbox, merge.steps, merge.input_list) == (("h",), (), "")


@pytest.mark.parametrize(
    ("text", "level"),
    [
        ("ValidationCommand = v", 2),
        ('Prologue = ""', 0),
        ("InputDataList = l", 2),
        ('Executable = "$TOP/x"', 2),
        ("OutputSandbox = job.info", 2),
        ('InputSandbox = "LFN:/a.tgz"', 2),
        ("InputSandbox = a.txt", 0),
        pytest.param(f'Arguments = "{"word " * 30_000} >list.txt"', 2, id="a long line"),
    ],
)
def test_no_old_pilot_gets_a_job_that_it_would_do_otherwise(text, level):
    assert job(text).needs(0).pilot_level == level


def test_a_job_of_the_first_edition_keeps_its_meaning():
    text = """Executable = a.sh; ExecutionEnvironment = "V=a%20b"; OutputSandbox = "a,b";
        InputSandbox = a.tar; Prologue = {1, 2}; OutputFile = h; MinRAM = "lots";
        Requirements = other.Size == MinRAM; Nodes = {[FirstEvent = -1; Arguments = root.OutputFile]}"""
    description = jdl.parse(text, dialect="dirac", edition=1)
    assert description.payload(0, 1) == Payload(
        "a.sh", ("h",), environment=(("V", "a%20b"),), input_sandbox=("a.tar",), output_sandbox=("a,b",)
    )
    assert description.needs(0).attributes == (("MinRAM", '"lots"'),)


def test_a_keyword_is_never_split_or_decoded():
    made = Job(executable="x", output_sandbox="a,b", attributes={"ExecutionEnvironment": {"V": "a%20b"}})
    payload = jdl.parse(made.jdl).payload(0, 1)
    assert (payload.output_sandbox, payload.environment) == (("a,b",), (("V", "a%20b"),))
