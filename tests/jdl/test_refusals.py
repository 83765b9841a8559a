"""What a file asks for happens, or `submit` refuses it. Such a file can still be read."""

import json

import pytest

from dirac_wms import jdl
from dirac_wms.cli.main import main
from dirac_wms.client import Job
from dirac_wms.core.errors import BadInput, JdlError
from dirac_wms.jdl import job_arrays, spelling
from dirac_wms.jdl.classads.conditions import condition


def job(text, **options):
    return jdl.parse(f'Executable = "a.sh";\n{text}', **options)


@pytest.mark.parametrize(
    ("text", "part"),
    [
        (
            'OutputSandbx = {"h.root"}',
            'did you mean OutputSandbox? If it is your own, add CustomAttributes = {"',
        ),
        ('OutputSandbox = "a"; outputsandbox = {"b"}', "which this would drop"),
        ('InputData = {"/a", "/b"}; InputData = "/b"', "which this would drop"),
        ('StdOut = "o"', "did you mean StdOutput?"),
        ('Sties = "a"', "did you mean Sites?"),
        ("Parameter.Seed = {1, 2}", "did you mean Parameters?"),
        ("Memry = 5; Requirements = other.Memry > 1", "did you mean Memory?"),
        ("Memry = Memry", "did you mean Memory?"),
        ("Nodes = {[Epilog = e]}", "did you mean Epilogue?"),
        ('CustomAttributes = "Memory"', "has its own meaning"),
        ('Packages = {"ROOT"}', "use Container"),
        ("WholeNodes = true", "NodeGroups"),
        ("HostNumber = 2", "NodeGroups"),
        ('SitesList = "a"', "use Site"),
        ('OutputSandboxBaseDestURI = "gsiftp://se.example.org/out"', "OutputData"),
        ('OutputSandboxDestURI = {"gsiftp://localhost", "other.txt"}', "OutputData"),
        ('DataRequirements = {[InputData = {"lfn:/a"}]}', "InputData"),
        ('OutputArchive = {"r.zip:*.root,a.txt@disk=1"}', 'write OutputFile = {"*.root", "a.txt"}'),
        ('Output = {"a.txt", "logs:*.log"}', "the archive 'logs' isn't made"),
        ('OutputFile = "a@disk=2"', "one copy is stored"),
        ('OutputFile = {"a@X", "b@Y"}', "the same storage"),
        ('OutputFile = "../a"', "outside the job's folder"),
        ('InputDataList = l; InputDataListFormat = "merge:/a.xml"', "xml-single or txt-list"),
        ('InputSandbox = "SB:Store|/a.tar.bz2"', "can be fetched"),
        ('InputSandbox = "*.c"; InputSandboxBaseURI = "gsiftp://h/d"', "name each file"),
        ('InputFile = "a.txt"', "without LF:"),
        ("GridCE = ce", 'CEName = "site/ce"'),
        ('PrologueArguments = "x"', "without Prologue"),
        ("ParameterStep = 2", "without Parameters"),
        ("NbEvents = 10; EventsPerJob = 2", "without Splittable"),
        ("FirstEvent = 400", "without Splittable"),
        ('SplitArguments = "x"', "without Split"),
        ('JobType = "MPICH"', "mpirun"),
        ('VirtualOrganisation = "lhcb"; Environment = {"A=1", "PATH=.:$PATH"}', "wouldn't be expanded"),
        ("MaxRAM = 4", 'write Memory = "4GB" or "4MB"'),
        ('Arguments = "in_PARAM_.txt"', "no Parameters"),
        ('Parameters = 3; Arguments = "%n"; ShallowRetryCount = 1', "--dialect dirac"),
        ('Parameters = 3; Arguments = "%(FirstEvent)s"', "write %%(FirstEvent)s"),
        ('Parameters.Model = {a, b}; Arguments = "%(Modle)s"', "nothing fills %(Modle)s"),
        ('Split = "production:1-2"; Arguments = "#alienfilename#"', "nothing fills #alienfilename#"),
        ('Requirements = fqanMember("VOMS:/a", other.Rules)', "fqanMember isn't evaluated"),
        ("Near = anyMatch(other.storage, target.Free > 1); Rank = Near", "anyMatch isn't evaluated"),
    ],
)
def test_a_refusal_says_where_and_what_to_write(text, part):
    description = job(text)
    [refusal] = description.refusals
    assert refusal.startswith("job.jdl:2:") and part in refusal
    with pytest.raises(JdlError) as raised:
        description.require_no_refusal()
    assert raised.value.message == refusal


@pytest.mark.parametrize(
    "text",
    [
        'OutputSandbx = 1; CustomAttributes = {"outputsandbx"}',
        'Packages = "ROOT"; CustomAttributes = "Packages"',
        "CustomAttributes = Memry; Nodes = {[Memry = 1]}",
        "Memry = 5; Requirements = other.Memory > Memry",
        'Memry = 5; Requirements = "other.Memory > my.Memry"',
        "Memry = 5; Nodes = {[Memory = root.Memry]}",
        'Memry = 5; JDLVariables = {"Memry"}',
        "Parameters.Events = {1, 2}; Events = %(Events)s",
        "MaxWallTime = 60",
        "WholeNodes = false; HostNumber = 1",
        "Speculate = false; OpenEnded = false",
        'CheckpointFiles = "a"; CustomAttributes = "CheckpointFiles"',
        'OutputSandboxBaseDestURI = "gsiftp://localhost"',
        'MaxRAM = "4GB"',
        "MaxRAM = 4000",
        "MinRAM = 100; MaxRAM = 200",
        'Environment = "MY_PARAM_FILE=x"',
        'JobType = "Interactive"',
        'Parameters = 2; Arguments = "%%(FirstEvent)s"',
    ],
)
def test_what_is_meant_is_taken_without_a_word(text):
    description = job(text)
    assert (description.refusals, description.warnings) == ((), [])


def test_a_programs_own_placeholder_is_left():
    description = job('Parameters = 2; Arguments = {"%(asctime)s"}')
    assert not description.refusals
    assert description.payload(1, 1).arguments == ("%(asctime)s",)


def test_no_misspelling_hides_among_many_names():
    many = [f"Label{number}" for number in range(spelling.MOST_SEARCHES)]
    text = "".join(f"{name} = 1;" for name in many) + "OutputSandbx = a;"
    assert "too many to check" in job(text).refusals[0]
    [refusal] = job(f"{text} CustomAttributes = {{{', '.join(many)}}}").refusals
    assert "did you mean OutputSandbox?" in refusal


def test_a_change_or_a_policy_is_refused_alike():
    with pytest.raises(BadInput, match="GB in DIRAC 8"):
        jdl.check_changes({"MaxRAM": "4"})
    with pytest.raises(BadInput, match="fqanMember"):
        jdl.check_changes({"Rank": 'fqanMember("a", other.B)'})
    with pytest.raises(BadInput, match="fqanMember"):
        condition("START", 'fqanMember("a", other.B)')


def test_check_reads_what_submit_would_refuse(tmp_path, capsys):
    (path := tmp_path / "a.jdl").write_text("Executable = x; OutputSandbx = h; InputSandbox = gone;")
    assert main(["check", str(path), "--json"]) == 0
    out, err = capsys.readouterr()
    misspelt, missing = json.loads(out)["refusals"]
    assert "OutputSandbx" in misspelt and "'gone'" in missing
    assert err == f"submit would refuse: {misspelt}\nsubmit would refuse: {missing}\n"
    with pytest.raises(JdlError, match="OutputSandbx"):
        Job.from_file(path).check()


@pytest.mark.parametrize(
    ("directive", "variable", "tasks", "most"),
    [
        ("#SBATCH --array=1-10", "SLURM_ARRAY_TASK_ID", range(1, 11), 0),
        ("#SBATCH -c 2 -a 0-15:4%2", "SLURM_ARRAY_TASK_ID", [0, 4, 8, 12], 2),
        ("#SBATCH --array 1,5-6", "SLURM_ARRAY_TASK_ID", [1, 5, 6], 0),
        ("#PBS -J 2-4", "PBS_ARRAY_INDEX", [2, 3, 4], 0),
        ("#PBS -t 1-2", "PBS_ARRAYID", [1, 2], 0),
        ("#$ -t 1-5:2", "SGE_TASK_ID", [1, 3, 5], 0),
        ('#BSUB -J "fit[1-3]"', "LSB_JOBINDEX", [1, 2, 3], 0),
    ],
)
def test_the_jdl_that_is_shown_for_a_job_array_makes_its_tasks(tmp_path, directive, variable, tasks, most):
    (tmp_path / "a.sh").write_text(f"#!/bin/sh\n\n{directive}\ntrue\n")
    with pytest.raises(BadInput, match="asks for a job array") as raised:
        Job(executable="a.sh", folder=tmp_path).check()
    mended = job(raised.value.message.partition(". Add ")[2])
    given = [mended.payload(index, 1).environment for index in range(mended.count)]
    assert (given, mended.max_running) == ([((variable, str(task)),) for task in tasks], most)
    assert Job.from_jdl(mended.text, folder=tmp_path).check() == []


@pytest.mark.parametrize(
    ("text", "script", "is_refused"),
    [
        ('Executable = "/bin/bash"; Arguments = "-e a.sh"', "#SBATCH --array=1-3", True),
        ('Executable = a.sh; Environment = "SLURM_ARRAY_TASK_ID=2"', "#SBATCH --array=1-3", False),
        ("Executable = a.sh", "##SBATCH --array=1-3\n#SBATCH -A 12 # --array=1-3", False),
        ("Executable = a.sh", "cat <<END\n#SBATCH --array=1-3\nEND", False),
    ],
)
def test_only_a_directive_that_the_batch_system_would_heed_counts(text, script, is_refused):
    refusal = job_arrays.refusal(jdl.parse(text), lambda name: script.encode() * (name == "a.sh"))
    assert bool(refusal) == is_refused


@pytest.mark.parametrize("earlier", ['""', "{}", '"a"', '{"b", "a"}'])
def test_a_repeated_list_that_drops_no_file_is_accepted(earlier):
    described = job(f'OutputSandbox = {earlier}; OutputSandbox = {{"a", "b"}};')
    assert (described.refusals, described.payload(0, 1).output_sandbox) == ((), ("a", "b"))
