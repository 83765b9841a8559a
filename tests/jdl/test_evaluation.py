"""Requirements and Rank, evaluated by the ClassAd library."""

import os
import subprocess
import sys

import pytest

from dirac_wms import jdl
from dirac_wms.core.spec import Needs
from dirac_wms.jdl.classads.expressions import FUNCTIONS, MOST_LEVELS

evaluation = pytest.importorskip(
    "dirac_wms.jdl.classads.evaluation", reason="HTCondor's wheels are for Linux only"
)
RESOURCE = evaluation.resource_ad(
    {
        "Memory": 8000,
        "Site": "a",
        "Parts": ["x", "y"],
        "Load": -0.5,
        "Up": True,
        "Odd name": 'q"\\',
        "Big": 2**70,
    }
)


def ad(text, index=0, **extra):
    return evaluation.job_ad(jdl.parse("Executable = a;" + text).needs(index), extra)


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("", True),
        ("Requirements = false", False),
        ('Requirements = Other.Site == "A" && TARGET.Up && other.Load < 0', True),
        ('Requirements = other["Memory"] > 9000', False),
        ("Requirements = other.Absent > 1", False),
        ("Requirements = other.Site > 1", False),
        ("Requirements = other.Parts", False),
        ('Requirements = Memory == 8000 && Site == "a"', True),
        ('Memory = "1GB"; Requirements = Memory == 1024 && other.Memory > my.Memory', True),
        ('TTL = "1 min"; Requirements = TTL == 60 && WallTime == 60', True),
        ("Requirements = NumberOfProcessors == 1 && GPUs == 0 && Priority == 1", True),
        ('JobName = n; Requirements = JobName == "n"', True),
        ('Requirements = stringListMember(other.Site, "a,b")', True),
        ('Requirements = Member("x", other.Parts)', True),
        ('Requirements = member(other.Parts, "x")', True),
        ('TTL = 1; Part = "x"; Requirements = member(other.Parts, Part)', True),
        ('TTL = 1; Requirements = member(other.Site, {"a"})', True),
        (r'Requirements = regexp("^\w\b$", other.Site)', True),
        (r"""Requirements = other.'Odd name' == "q\"\\" """, True),
        ("Requirements = 0x10 == 16 && other.Big > 1e20", True),
        ("Requirements = " + " || ".join(["false"] * (MOST_LEVELS - 1) + ["true"]), True),
        ("Requirements = " + "bool( " * 99 + " && ".join(["true"] * 200) + ")" * 99, True),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_requirements(text, verdict):
    assert ad(text).accepts(RESOURCE) is verdict


@pytest.mark.parametrize(
    ("rank", "value"),
    [
        ('""', 0.0),
        ("other.Memory / 2", 4000.0),
        ("-other.Load", 0.5),
        ("other.Up", 1.0),
        ("other.Absent", 0.0),
        ("other.Site", 0.0),
        ('real("NaN")', 0.0),
    ],
)
def test_rank(rank, value):
    assert ad(f"Rank = {rank}").rank(RESOURCE) == value


def test_subjobs_get_their_own_verdicts():
    text = "Parameters = {4000, 16000}; Wanted = %s; Requirements = other.Memory >= Wanted"
    assert [ad(text, index).accepts(RESOURCE) for index in (0, 1)] == [True, False]


def test_an_expression_that_the_library_refuses_matches_nothing():
    assert not evaluation.job_ad(Needs(requirements='absTime("no date")'), {}).accepts(RESOURCE)


def test_the_jdl_cannot_claim_an_owner():
    assert not ad('owner = "root"; Requirements = Owner == "root"', Owner="ana").accepts(RESOURCE)
    assert ad('Requirements = Owner == "ana"', Owner="ana").accepts(RESOURCE)


@pytest.mark.parametrize(
    ("text", "volatile"),
    [
        ('Requirements = other.Site == "time()"; Unused = time()', False),
        ("Requirements = Time() > 0", True),
        ("Rank = random(5)", True),
        ('Requirements = other["CurrentTime"] > 0', True),
        ('Now = CurrentTime; Requirements = my["Now"] > 0', True),
    ],
)
def test_volatile(text, volatile):
    assert ad(text).volatile is volatile


@pytest.mark.parametrize("function", FUNCTIONS.values())
def test_the_library_has_each_allowed_function(function):
    tries = ["", "1", '"1"', "{1}", "1, 1", "1, {1}", '"1", "1"', '"1", 1', '"1", {"1"}', '"<", {1}, 1']
    calls = [f"!isError({function}({given}))" for given in [*tries, "true, 1, 1", '"1", "1", "1"']]
    assert ad("Requirements = " + " || ".join(calls)).accepts(RESOURCE)


@pytest.mark.parametrize("setting", [None, "/absent/condor_config"])
def test_importing_leaves_the_environment_as_it_was(setting):
    environment = {name: value for name, value in os.environ.items() if name != "CONDOR_CONFIG"}
    code = "import os, dirac_wms.jdl.classads.evaluation; print(os.environ.get('CONDOR_CONFIG'))"
    result = subprocess.run(
        [sys.executable, "-c", code],
        env=environment | ({"CONDOR_CONFIG": setting} if setting else {}),
        capture_output=True,
        text=True,
    )
    assert (result.stdout, result.stderr) == (f"{setting}\n", "")
