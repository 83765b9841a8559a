"""Files written for DIRAC, gLite and AliEn do here what they do there."""

import os
import pwd
import tarfile
from xml.etree import ElementTree

import pytest

from tests.e2e.test_provenance_commands import lose

pytestmark = pytest.mark.e2e


def finished(site, text, code=0):
    job = site.submit(text)
    site.cli("wait", job, code=code)
    return job


def pack(site, name, member, text):
    with tarfile.open(site.work / name, "w:gz") as archive:
        archive.add(site.write(f"packed/{member}", text), member)


def test_a_dirac_job(site):
    pack(
        site,
        "code.tar.gz",
        "bin/tool",
        '#!/bin/sh\necho "$V|$JOBID|$DIRACJOBID|$DIRACSITE|$DIRAC_PROCESSORS"\n',
    )
    site.write("more.txt", "")
    job = finished(
        site,
        """Executable = "$DIRAC_WMS_FOLDER/bin/tool"; Arguments = "; echo $USER $LOGNAME >a; ls *.gz >b";
        InputSandbox = "code.tar.gz, more.txt"; OutputSandbox = "a, b, job.info"; JobName = run %j;
        ExecutionEnvironment = {"V=a%20b%3Dc"}; NumberOfProcessors = 2;""",
    )
    account = pwd.getpwuid(os.geteuid()).pw_name
    assert site.output(job) == f"a b=c|{job}|{job}|here|2\n"
    assert (site.output(job, "a"), site.output(job, "b")) == (f"{account} {account}\n", "code.tar.gz\n")
    assert {f"/Job/JobID = {job}", f"/Job/JobName = run {job}"} <= {*site.output(job, "job.info").split("\n")}


def test_a_long_command_line_runs_as_in_a_shell(site):
    words = " ".join(f"file{number:012}" for number in range(10_000))
    job = finished(site, f'Executable = echo; Arguments = "{words} >list.txt"; OutputSandbox = list.txt;')
    assert site.output(job, "list.txt") == words + "\n"


def test_steps_are_shipped_and_decide(site):
    site.write("tools/before.sh", '#!/bin/sh\necho "$1" > h.root\n')
    site.write("after.sh", "#!/bin/sh\necho after >> h.root\n")
    text = """Executable = "/bin/true"; Prologue = "tools/before.sh"; PrologueArguments = "'job %j'";
        Epilogue = "after.sh"; OutputFile = {"h.root"};"""
    job = finished(site, text)
    assert site.output(job, "h.root") == f"job {job}\nafter\n"
    job = finished(site, text + 'ValidationCommand = "/bin/false";', code=1)
    assert "The ValidationCommand /bin/false exited with code 1" in site.job(job).values()
    site.cli("replay", job, code=1)
    assert (site.work / f"{job}.1/h.root").read_text() == f"job {job}\nafter\n"


def test_an_alien_job_lists_its_input_and_registers_its_output(site):
    for name in ("a&b", "c"):
        site.put(f"/alice/raw/{name}", name)
    job = finished(
        site,
        """Executable = "/bin/cp"; Arguments = "wn.xml seen.xml"; InputData = {"LF:/alice/raw/*"};
        InputDataList = "wn.xml"; InputDataListFormat = "xml-single"; OutputSandbox = "seen.xml";
        Output = {"*.xml@disk=1"}; OutputDir = "/alice/out";""",
    )
    files = ElementTree.fromstring(site.output(job, "seen.xml")).findall("collection/event/file")
    assert [(file.get("name"), file.get("size")) for file in files] == [("a&b", "3"), ("c", "1")]
    assert all(file.get("turl").startswith("file:///") for file in files)
    listed = site.cli("data", "ls", "/alice/out").stdout
    assert "seen.xml" in listed and "wn.xml" not in listed


def test_a_catalogued_tar_is_unpacked_in_the_sandbox_and_not_as_data(site):
    for name in ("code", "data"):
        pack(site, f"{name}.tgz", f"{name}.txt", name)
        site.cli("data", "put", f"{name}.tgz", f"/vo/tars/{name}.tgz")
    job = finished(
        site,
        """Executable = "ls"; Arguments = "*.txt"; InputSandbox = "LFN:/vo/tars/code.tgz";
        InputData = "/vo/tars/data.tgz";""",
    )
    assert site.output(job) == "code.txt\n"


@pytest.mark.parametrize("command", ["submit", "run", "why"])
def test_a_refusal_comes_before_anything_is_sent(site, command):
    site.write("job.jdl", 'Executable = "/bin/true"; OutputSandbx = {"h.root"};')
    before = site.json("jobs")
    assert "did you mean OutputSandbox?" in site.cli(command, "job.jdl", code=2).stderr
    assert site.json("jobs") == before


def test_a_merge_and_a_remake_get_the_sandbox_unpacked(grid):
    pack(grid, "tools.tgz", "bin/add", "#!/bin/sh\nxargs cat <$DIRAC_WMS_INPUT_LIST | paste -sd+ >sum.txt\n")
    disk = 'OutputSE = "north-disk";'
    common = 'InputSandbox = "tools.tgz"; Executable = "test"; Arguments = "-x bin/add"; Epilogue = "echo";'
    job = finished(
        grid,
        f"""{common} EpilogueArguments = "%s >n.txt"; Parameters = {{1, 2}}; OutputSandbox = "n.txt";
        MergeExecutable = "bin/add";""",
    )
    assert grid.output(job, "sum.txt") == "1+2\n"
    finished(grid, f'{common} EpilogueArguments = "%j >n.txt"; OutputData = "LFN:/vo/again/n.txt";' + disk)
    lose(grid, "/vo/again/n.txt")
    assert grid.cli("remake", "/vo/again/n.txt").stdout == "/vo/again/n.txt has the same checksum as before\n"
