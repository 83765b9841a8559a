"""The table of JDL attributes: their other names, their types, and what each means for matching."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from dirac_wms.core.limits import SUBJOBS
from dirac_wms.core.spec import Needs
from dirac_wms.core.spelling import near_name
from dirac_wms.jdl import values as v
from dirac_wms.jdl.values import ValueType, whole

# Raised by each release that gives a meaning to text which the last one took otherwise.
EDITION = 2
# DIRAC's name for Environment, under which the values are percent-encoded.
ENCODED_ENVIRONMENT = "executionenvironment"


@dataclass(frozen=True, slots=True)
class Attribute:
    name: str
    kind: ValueType = v.ANYTHING
    also: str = ""  # other names, between blanks
    dialect: str = ""  # the only dialect that has it
    changeable: bool = False  # by `modify`
    need: str = ""  # its field in Needs, by which matching and expressions see it
    placement: bool = False  # it says where a job may run, and not what it gets there
    whole_submission: bool = False  # so nodes neither inherit it nor set it
    unhonoured: str = ""  # why it has no effect
    refused: bool = False  # since that would change the job's inputs, outputs, success, place or resources
    met: str = ""  # a pattern of the values that ask only for what happens anyway
    unless: str = ""  # the attribute that says the same in our way, beside which it is harmless
    since: int = 1  # the first edition in which it has its meaning


def _harmless(names: str, why: str, dialect: str = "") -> list[Attribute]:
    return [Attribute(name, dialect=dialect, unhonoured=why) for name in names.split()]


def _refused(names: str, why: str, dialect: str = "", **more: Any) -> list[Attribute]:
    return [Attribute(name, dialect=dialect, unhonoured=why, refused=True, **more) for name in names.split()]


_NO = "false|no|n|0"
_SEVERAL_NODES = "ask for cores with NumberOfProcessors, or for nodes with NodeGroups"

ATTRIBUTES = (
    Attribute("Executable", v.PATH),
    Attribute("Arguments", v.COMMAND_LINE),
    Attribute("Prologue", v.PATH, dialect="glite", since=2),
    Attribute("PrologueArguments", v.COMMAND_LINE, since=2),
    Attribute("Epilogue", v.PATH, dialect="glite", since=2),
    Attribute("EpilogueArguments", v.COMMAND_LINE, since=2),
    Attribute("ValidationCommand", v.PATH, dialect="alien", since=2),
    Attribute("Environment", v.ENVIRONMENT, "ExecutionEnvironment"),
    Attribute("JDLVariables", dialect="alien", since=2),
    Attribute("StdInput", v.PATH),
    Attribute("StdOutput", v.STREAM),
    Attribute("StdError", v.STREAM),
    Attribute("SharedFileSystem", v.NAME),
    Attribute("WorkingDirectory", v.PATH),
    Attribute("StdInputPath", v.PATH),
    Attribute("StdOutputPath", v.PATH),
    Attribute("StdErrorPath", v.PATH),
    Attribute("InputSandbox", v.SANDBOX),
    Attribute("InputSandboxBaseURI", v.PATH, dialect="glite", since=2),
    Attribute("UnpackInputSandbox", v.BOOLEAN, since=2),
    Attribute("OutputSandbox", v.OUTPUTS),
    Attribute("CheckpointFiles", v.OUTPUTS, since=2),
    Attribute("CheckpointExitCode", whole(1, 255), since=2),
    Attribute("InputData", v.LOGICAL_NAMES),
    Attribute("InputDataQuery", v.QUERY, since=2),
    Attribute("AllowPartialInput", v.BOOLEAN, whole_submission=True, since=2),
    Attribute("InputFile", v.CATALOGUE_FILES),
    Attribute("InputDataList", v.STREAM, dialect="alien", since=2),
    Attribute("InputDataListFormat", v.NAME, dialect="alien", since=2),
    Attribute("OutputData", v.OUTPUT_DATA),
    Attribute("Output", since=2),
    Attribute("OutputFile", since=2),
    Attribute("OutputSE", v.NAMES),
    Attribute("OutputPath", v.LOGICAL_NAME, "OutputDir"),
    Attribute("OutputMetadata", v.METADATA, since=2),
    Attribute("InheritMetadata", v.INHERITED_KEYS, since=2),
    Attribute("ReplaceOutput", v.BOOLEAN, whole_submission=True, since=2),
    Attribute("Container", v.PATH),
    Attribute("DelegatedCredential", v.BOOLEAN),
    Attribute("JobName", v.NAME),
    Attribute("JobGroup", v.NAME),
    Attribute("JobType", v.NAME, need="job_type"),
    Attribute("JobTag", dialect="alien"),
    Attribute("VirtualOrganisation", dialect="glite"),
    Attribute("VirtualOrganization"),
    Attribute("CustomAttributes", v.NAMES, since=2),
    Attribute("NumberOfProcessors", whole(1), "CPUNumber CPUCores", changeable=True, need="cores"),
    Attribute("MinNumberOfProcessors", whole(1)),
    Attribute("SMPGranularity", whole(1), dialect="glite"),
    Attribute("NodeGroups", v.NODE_GROUPS, changeable=True),
    Attribute("Memory", v.MEGABYTES, "MaxRAM MemorySize", changeable=True, need="memory_mb"),
    Attribute("MinRAM", v.MEGABYTES, since=2),
    Attribute("Disk", v.MEGABYTES, "WorkDirectorySize", changeable=True, need="disk_mb"),
    Attribute("GPUs", whole(0), changeable=True, need="gpus"),
    Attribute("WallTime", v.SECONDS, "TTL", changeable=True, need="wall_seconds"),
    Attribute("CPUTime", v.SECONDS, "MaxCPUTime", changeable=True, need="expected_seconds"),
    Attribute("CPUTimeLimit", v.SECONDS),
    Attribute("ElapsedTimeLimit", v.SECONDS),
    Attribute("ElapsedTimeWarning", v.SECONDS),
    Attribute("Priority", whole(0, 10), changeable=True, need="priority"),
    Attribute("Site", v.SITES, "Sites", changeable=True, need="sites", placement=True),
    Attribute(
        "BannedSites", v.BANNED_SITES, "BannedSite", changeable=True, need="banned_sites", placement=True
    ),
    Attribute("CEName", v.NAME, changeable=True, need="ce_name", placement=True),
    Attribute("GridCE", since=2),
    Attribute("Tags", v.TAGS, changeable=True, need="tags", placement=True),
    Attribute("Platform", v.NAME, changeable=True, need="platform", placement=True),
    Attribute("Requirements", v.EXPRESSION, changeable=True, need="requirements", placement=True),
    Attribute("Rank", v.EXPRESSION, changeable=True, need="rank", placement=True),
    Attribute("RetryCount", whole(0)),
    Attribute("ShallowRetryCount", whole(-1), dialect="glite"),
    Attribute("LimitGrowth", whole(1, 64), whole_submission=True),
    Attribute("MaxWaitTime", v.SECONDS, whole_submission=True),
    Attribute("ExpiryTime", whole(0, 2**33), dialect="glite", whole_submission=True),
    Attribute("NotBefore", whole(0, 2**33), whole_submission=True),
    Attribute("Deadline", whole(0, 2**33), whole_submission=True),
    Attribute("Lifetime", v.SECONDS, whole_submission=True),
    Attribute("Notify", v.JABBER_ADDRESS, whole_submission=True),
    Attribute("DependsOn", v.JOB_IDS, whole_submission=True),
    Attribute("MaxRunning", whole(0), "max_nodes_running max_running_nodes", whole_submission=True),
    Attribute("HoldOnFailures", v.BOOLEAN, whole_submission=True),
    Attribute("Speculate", v.BOOLEAN, whole_submission=True, since=2),
    Attribute("Parameters", v.STRUCTURE, whole_submission=True),
    Attribute("ParameterStart", v.STRUCTURE, whole_submission=True),
    Attribute("ParameterStep", v.STRUCTURE, whole_submission=True),
    Attribute("ParameterFactor", v.STRUCTURE, whole_submission=True),
    Attribute("Type", v.NAME),
    Attribute("Nodes", v.STRUCTURE, dialect="glite", whole_submission=True),
    Attribute("Dependencies", v.STRUCTURE, dialect="glite", whole_submission=True),
    Attribute("NodeName", v.NAME),
    Attribute("NodeFolder", v.PATH),
    Attribute("DefaultNodeRetryCount", whole(0), dialect="glite", whole_submission=True),
    Attribute("DefaultNodeShallowRetryCount", whole(-1), dialect="glite", whole_submission=True),
    Attribute("Split", v.NAME, dialect="alien", whole_submission=True),
    Attribute("SplitArguments", v.COMMAND_LINE, dialect="alien", whole_submission=True),
    Attribute("JDLArguments", dialect="alien"),
    Attribute("FilesPerJob", whole(1), "SplitMaxInputFileNumber", whole_submission=True),
    Attribute("BytesPerJob", v.BYTES, "SplitMaxInputFileSize", whole_submission=True),
    Attribute("OpenEnded", v.BOOLEAN, whole_submission=True, since=2),
    Attribute("GroupWaitTime", v.SECONDS, whole_submission=True, since=2),
    Attribute("MaxSubjobs", whole(1, SUBJOBS), whole_submission=True, since=2),
    Attribute("Splittable", v.BOOLEAN, whole_submission=True),
    Attribute("NbEvents", whole(1, 10**15)),
    Attribute("FirstEvent", whole(0, 10**15), whole_submission=True, since=2),
    Attribute("EventsPerJob", whole(1, 10**15), whole_submission=True),
    Attribute("CPUPerEvent", v.SECONDS_EACH),
    Attribute("SizePerEvent", v.KILOBYTES_EACH),
    Attribute("TargetRunTime", v.SECONDS, whole_submission=True),
    Attribute("TargetOutputSize", v.MEGABYTES, whole_submission=True),
    Attribute("Merge", v.STRUCTURE, whole_submission=True),
    Attribute("MergeExecutable", v.PATH, whole_submission=True),
    Attribute("MergeArguments", v.COMMAND_LINE, whole_submission=True),
    Attribute("MergeOutputSandbox", v.OUTPUTS, whole_submission=True),
    Attribute("MergeOutputData", v.OUTPUT_DATA, whole_submission=True),
    Attribute("MergeFanIn", whole(0), whole_submission=True),
    Attribute("MergeAssociative", v.BOOLEAN, whole_submission=True, since=2),
    Attribute("MinSuccessFraction", v.FRACTION, whole_submission=True),
    *_refused("SitesList", "use Site", unless="Site"),
    *_refused("SEList", "use OutputSE", unless="OutputSE"),
    *_refused("GridRequiredCEs SubmitTo QueueName", "use CEName", unless="CEName"),
    *_refused("CERequirements", "use Requirements"),
    *_refused("GPUNumber", "use GPUs", met="0", unless="GPUs"),
    *_refused("GPUModel", "ask for it with Tags", unless="Tags"),
    *_refused("WholeNode", _SEVERAL_NODES, met=_NO),
    *_refused("WholeNodes", _SEVERAL_NODES, "glite", met=_NO),
    *_refused("HostNumber NodeNumber", _SEVERAL_NODES, "glite", met="1"),
    *_refused("StopSigRegex StopSigNumber StopSigStartWork StopSigFinishWork", "use ElapsedTimeWarning"),
    *_refused("DataRequirements", "name the files in InputData", "glite"),
    *_refused(
        "OutputSandboxBaseDestURI OutputSandboxDestURI",
        "leave it out and fetch the files with `output`, or store them with OutputData",
        "glite",
        met="gsiftp://localhost/?",
    ),
    *_refused(
        "Packages", "no software is set up; use Container, or ask for sites that have it with Tags", "alien"
    ),
    *_refused("OutputArchive", "list the files in OutputFile", "alien", since=2),
    *_refused("OutputErrorE", "use OutputSandbox, which comes back from a failed job too", "alien"),
    *_refused("InputDataCollection", "name the files or a pattern in InputData", "alien"),
    *_refused("InputBox InputDownload", "list the files in InputFile, each after LF:", "alien"),
    *_refused("MergeOutputDir", "use MergeOutputData, which goes to OutputPath", "alien"),
    *_harmless("Owner OwnerGroup OwnerDN User", "your token decides the owner and the group"),
    *_harmless(
        "LogLevel DIRACSetup JobConfigArgs JobRequirements SoftwareDistModule DisableCPUCheck",
        "it is a setting of DIRAC's own software",
    ),
    *_harmless(
        "InputDataPolicy InputDataModule DisableDataScheduling",
        "input data is always copied to the job's folder",
    ),
    *_harmless("MaxNumberOfProcessors", "a job gets the fewest cores that it asks for"),
    *_harmless("Email", "no mail is sent; Notify takes a Jabber address"),
    *_harmless("MyProxyServer", "a job with DelegatedCredential gets each renewal", "glite"),
    *_harmless("PerusalFileEnable PerusalTimeInterval", "`logs` shows a running job's output", "glite"),
    *_harmless("DataAccessProtocol DataCatalog DataCatalogType", "there is one catalogue", "glite"),
    *_harmless("FuzzyRank", "the highest Rank wins", "glite"),
    *_harmless("AllowZippedISB", "sandboxes always travel as archives", "glite"),
    *_harmless("UserTags", "use JobGroup", "glite"),
    *_harmless("Price", "use Priority"),
    *_harmless("GUIDFile", "the catalogue has no GUIDs", "alien"),
)

# By name, each attribute's field in Needs.
NEEDS = {known.name: known.need for known in ATTRIBUTES if known.need}
PLACEMENT = tuple(known.name for known in ATTRIBUTES if known.placement)

# What people write who guess a name, and no spelling check would find.
_GUESSES = {
    "args": "Arguments",
    "env": "Environment",
    "inputs": "InputSandbox",
    "outputs": "OutputSandbox",
    "startevent": "FirstEvent",
}
_SPELLINGS = {name.lower(): name for known in ATTRIBUTES for name in (known.name, *known.also.split())}
_KNOWN = {name.lower(): known for known in ATTRIBUTES for name in (known.name, *known.also.split())}
_ALIEN_SPELLINGS = frozenset({"ttl", "outputdir", "workdirectorysize", "splitmaxinputfilenumber", "cpucores"})


def lookup(name: str) -> Attribute | None:
    """The attribute that `name` means in any letter case. `Parameters.X` counts as `Parameters`."""
    name = name.lower()
    return _KNOWN.get(name.partition(".")[0] if name.startswith("parameter") else name)


def needs_by_name(needs: Needs) -> dict[str, Any]:
    """Requirements and Rank are ClassAd text. What the job doesn't give is 0 or empty."""
    return {name: getattr(needs, field) for name, field in NEEDS.items()}


def since(name: str) -> int:
    known = lookup(name)
    return known.since if known else 1


def key(name: str) -> str:
    """The same string for all the names of one attribute: the canonical one, or lower case if unknown."""
    known = _KNOWN.get(name.lower())
    return known.name if known else name.lower()


def dialect_of(name: str) -> str:
    """The only dialect that has `name`, or ""."""
    known = lookup(name)
    return "alien" if name.lower() in _ALIEN_SPELLINGS else known.dialect if known else ""


def may_be_custom(name: str) -> bool:
    """Whether CustomAttributes can make `name` the user's own."""
    known = lookup(name)
    return not known or bool(known.unhonoured) or (known.since > 1 and known.name != "CustomAttributes")


@lru_cache(maxsize=4096)
def nearest(name: str) -> str:
    """The known name of which `name`, in lower case, looks like a misspelling, or ""."""
    name = name.partition(".")[0]
    if len(name) >= 50 or name in _GUESSES:
        return _GUESSES.get(name, "")
    return _SPELLINGS.get(near_name(name, _SPELLINGS), "")
