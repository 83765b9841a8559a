"""Names, units, defaults and ranges, and changes to them."""

import pytest

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput, JdlError
from dirac_wms.core.spec import Label, Needs, Payload, Retries


def job(text):
    return jdl.parse('Executable = "a.sh";' + text)


def test_defaults():
    description = job("")
    assert (description.kind, description.count, description.dialect) == ("job", 1, "dirac")
    assert description.needs(0) == Needs()
    assert description.payload(0, 1) == Payload("a.sh")
    assert description.retries(0) == Retries(0, 5)
    assert description.label(0, 1) == description.label(None, 1) == Label("", "", "User")
    assert (description.depends_on, description.max_running, description.merge) == ((), 0, None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('NumberOfProcessors = "4"', {"cores": 4}),
        ("CPUNumber = 4", {"cores": 4}),
        ("cpucores = 2 * 2", {"cores": 4}),
        ("MinNumberOfProcessors = 3", {"cores": 3}),
        ('Tags = {"8Processors", "MultiProcessor", "HMem"}', {"cores": 8, "tags": ("hmem",)}),
        ('Tags = "8Processors"; CPUNumber = 2', {"cores": 2}),
        ("Memory = 512", {"memory_mb": 512}),
        ('MaxRAM = "4GB"', {"memory_mb": 4096}),
        ("MemorySize = 1.5 GiB", {"memory_mb": 1536}),
        ('Memory = "1 kB"', {"memory_mb": 1}),
        ('Tags = "4GB"', {"memory_mb": 4096}),
        ("Disk = 2T", {"disk_mb": 2 * 1024**2}),
        ('WorkDirectorySize = {"6000MB"}', {"disk_mb": 6000}),
        ("GPUs = 2", {"gpus": 2}),
        ('Tags = {"GPU"}', {"gpus": 1}),
        ("WallTime = 0x10", {"wall_seconds": 16}),
        ('TTL = "18 hours"', {"wall_seconds": 64800}),
        ('WallTime = "1-02:03:04"', {"wall_seconds": 93784}),
        ('MaxCPUTime = "10"', {"expected_seconds": 10}),
        ("CPUTime = 60*60*24", {"expected_seconds": 86400}),
        ('Site = {"b", "a", "b"}; BannedSite = c', {"sites": ("a", "b"), "banned_sites": ("c",)}),
        ('Sites = "b, a"', {"sites": ("a", "b")}),
        ("Site = ANY", {}),
        ('Site = ""; Memory = ""; Platform = ""; Requirements = ""; Tags = {}', {}),
        ('Priority = "0"', {"priority": 0}),
        (
            'JobType = MC; CEName = "s/ce"; Platform = EL9',
            {"job_type": "MC", "ce_name": "s/ce", "platform": "EL9"},
        ),
        ('Requirements = "other.A>1"; Rank = -other.B', {"requirements": "other.A > 1", "rank": "-other.B"}),
    ],
)
def test_needs(text, expected):
    assert job(text).needs(0) == Needs(**expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('ExecutionEnvironment = "A=b=c d"', {"environment": (("A", "b=c d"),)}),
        ('Environment = {"A=1", "B=", "A=%j"}', {"environment": (("A", "9"), ("B", ""))}),
        ('CPUTimeLimit = "2 min"', {"cpu_limit_seconds": 120}),
        ('StdInput = i; StdOutput = "log/%j"; StdError = ""', {"stdin": "i", "stdout": "log/9"}),
        ('OutputSandbox = "*.log"', {"output_sandbox": ("*.log",)}),
        ('InputData = {"LFN:/a", "lfn:/b", "/c*"}', {"input_data": ("/a", "/b", "/c*")}),
        (
            'InputSandbox = {"a", "file:///b", "lfn:/c", "gsiftp://h/d"}; InputFile = "LF:/e"',
            {
                "unpack": ("a", "b", "c", "d"),
                "input_sandbox": ("a", "/b"),
                "remote_inputs": ("LFN:/c", "gsiftp://h/d", "LFN:/e"),
            },
        ),
        (
            'OutputData = o; OutputSE = "B"; OutputDir = "/g/x"',
            {"output_data": ("o",), "output_se": ("B",), "output_path": "/g/x"},
        ),
    ],
)
def test_payload(text, expected):
    assert job(text).payload(0, 9) == Payload("a.sh", **expected)


def test_the_rest_of_a_job():
    description = job(
        'RetryCount = 2; ShallowRetryCount = -1; DependsOn = {3, "4"}; JobName = "n%j"; JobGroup = g'
    )
    assert description.retries(0) == Retries(2, 0)
    assert description.depends_on == (3, 4)
    assert description.label(0, 9) == Label("n9", "g", "User")


def test_attributes_have_canonical_names_and_units():
    assert job('ttl = "1 h"; tags = "2Processors"; InputData = ""; JobName = "%j"').attributes(0) == {
        "Executable": "a.sh",
        "WallTime": 3600,
        "Tags": ["2Processors"],
        "NumberOfProcessors": 2,
        "InputData": [],
        "JobName": "%j",
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Priority = 11", "not between 0 and 10"),
        ("NumberOfProcessors = 0", "not between 1 and"),
        ("GPUs = 1.5", "not a whole number"),
        ("GPUs = true", "not a number"),
        ("Memory = -1", "not between"),
        ("Memory = 2147483648", "not between"),
        ("Memory = 1/0", "not a number"),
        ('Memory = "1,5GB"', "not a number"),
        ('Memory = "4 hours"', "not a unit"),
        ('WallTime = "1e999999999"', "not a number"),
        ("RetryCount = -1", "not between"),
        ("DependsOn = {0}", "not between"),
        ("BannedSites = any", "every site"),
        (f'JobName = "{"x" * 256}"', "longer than 255"),
        (f'Site = "{"x" * 256}"', "longer than 255"),
        (r'JobGroup = "a\nb"', "control character"),
        ('StdOutput = "/etc/x"', "outside the job's folder"),
        ('StdError = "a/../../x"', "outside the job's folder"),
        ('StdError = "logs/"', "is a folder"),
        ('OutputSandbox = {"a", "../*"}', "outside the job's folder"),
        ('OutputData = "/etc/passwd"', "outside the job's folder"),
        ('InputData = "LFN:/a/../b"', "not a logical file name"),
        ('Environment = "A"', "not NAME=value"),
        ('Environment = {"A-B=1"}', "not NAME=value"),
        ('InputSandbox = "in_%j"', "isn't known until"),
        ("Requirements = {1}", "neither a condition nor a number"),
        ("Requirements = <name>", "not an expression"),
    ],
)
def test_a_wrong_value_is_refused_by_name(text, cause):
    with pytest.raises(JdlError, match=rf"^job.jdl:1:\d+: {text.split()[0]}: .*{cause}"):
        job(text)


def test_local_inputs():
    description = job('InputSandbox = {"x", "d/*", "x", "LFN:/y"}')
    assert list(description.local_inputs()) == [
        ("x", "x", "", False),
        ("d/*", "d/*", "", False),
        ("a.sh", "a.sh", "", True),
    ]
    assert list(job("InputSandbox = a.sh").local_inputs()) == [("a.sh", "a.sh", "", False)]
    assert list(jdl.parse("Executable = /bin/ls").local_inputs()) == []


def test_changes_overrule_the_file():
    description = job('Tags = "8Processors"; Site = a; Memory = 5; Limit = 3; Requirements = other.A')
    changes = jdl.check_changes(
        {
            "maxram": "4GB",
            "cpunumber": "2",
            "Sites": "c, b",
            "TTL": "2 hours",
            "requirements": "other.B < Limit",
        }
    )
    assert list(changes) == ["Memory", "NumberOfProcessors", "Site", "WallTime", "Requirements"]
    assert description.needs(0, changes) == Needs(
        cores=2,
        memory_mb=4096,
        wall_seconds=7200,
        sites=("b", "c"),
        requirements="other.B < Limit",
        attributes=(("Limit", "3"),),
    )
    assert description.needs(0, changes) is description.needs(0, dict(changes))
    assert description.needs(0, {"Site": "", "Requirements": "", "Tags": '{"x"}'}) == Needs(
        memory_mb=5, tags=("x",)
    )
    assert description.needs(0).sites == ("a",)


@pytest.mark.parametrize(
    "changes",
    [
        {"Executable": "b"},
        {"Owner": "b"},
        {"Zebra": "1"},
        {"Priority": "11"},
        {"Priority": "%j"},
        {"Memory": "lots"},
        {"Memory": '1; Executable = "b"'},
        {"Site": "a\0"},
        {"Requirements": "other.A =="},
        {"Rank": 'eval("1")'},
    ],
)
def test_wrong_changes_are_refused(changes):
    with pytest.raises(BadInput):
        jdl.check_changes(changes)
