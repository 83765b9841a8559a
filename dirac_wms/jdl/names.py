"""Every attribute that we know: its other names, its type, and whether we honour it."""

import difflib
from dataclasses import dataclass

from dirac_wms.jdl import values as v
from dirac_wms.jdl.values import Kind, whole


@dataclass(frozen=True, slots=True)
class Attribute:
    name: str
    kind: Kind = v.ANYTHING
    also: str = ""  # other names, between blanks
    dialect: str = ""  # the only dialect that has it
    changeable: bool = False  # by `modify`
    whole_submission: bool = False  # so nodes neither inherit it nor set it
    unhonoured: str = ""  # why it has no effect


def _unhonoured(names: str, why: str, dialect: str = "") -> list[Attribute]:
    return [Attribute(name, dialect=dialect, unhonoured=why) for name in names.split()]


ATTRIBUTES = (
    Attribute("Executable", v.PATH),
    Attribute("Arguments", v.COMMAND_LINE),
    Attribute("Environment", v.ENVIRONMENT, "ExecutionEnvironment"),
    Attribute("StdInput", v.PATH),
    Attribute("StdOutput", v.STREAM),
    Attribute("StdError", v.STREAM),
    Attribute("SharedFileSystem", v.NAME),
    Attribute("WorkingDirectory", v.PATH),
    Attribute("StdInputPath", v.PATH),
    Attribute("StdOutputPath", v.PATH),
    Attribute("StdErrorPath", v.PATH),
    Attribute("InputSandbox", v.SANDBOX),
    Attribute("OutputSandbox", v.OUTPUTS),
    Attribute("InputData", v.LOGICAL_NAMES),
    Attribute("InputFile", v.CATALOGUE_FILES),
    Attribute("OutputData", v.OUTPUT_DATA),
    Attribute("OutputSE", v.NAMES),
    Attribute("OutputPath", v.LOGICAL_NAME, "OutputDir"),
    Attribute("Container", v.PATH),
    Attribute("DelegatedCredential", v.BOOLEAN),
    Attribute("JobName", v.NAME),
    Attribute("JobGroup", v.NAME),
    Attribute("JobType", v.NAME),
    Attribute("JobTag", dialect="alien"),
    Attribute("VirtualOrganisation", dialect="glite"),
    Attribute("VirtualOrganization"),
    Attribute("NumberOfProcessors", whole(1), "CPUNumber CPUCores", changeable=True),
    Attribute("MinNumberOfProcessors", whole(1)),
    Attribute("SMPGranularity", whole(1), dialect="glite"),
    Attribute("NodeGroups", v.NODE_GROUPS, changeable=True),
    Attribute("Memory", v.MEGABYTES, "MaxRAM MemorySize", changeable=True),
    Attribute("Disk", v.MEGABYTES, "WorkDirectorySize", changeable=True),
    Attribute("GPUs", whole(0), changeable=True),
    Attribute("WallTime", v.SECONDS, "TTL", changeable=True),
    Attribute("CPUTime", v.SECONDS, "MaxCPUTime", changeable=True),
    Attribute("CPUTimeLimit", v.SECONDS),
    Attribute("ElapsedTimeLimit", v.SECONDS),
    Attribute("ElapsedTimeWarning", v.SECONDS),
    Attribute("Priority", whole(0, 10), changeable=True),
    Attribute("Site", v.SITES, "Sites", changeable=True),
    Attribute("BannedSites", v.BANNED_SITES, "BannedSite", changeable=True),
    Attribute("CEName", v.NAME, changeable=True),
    Attribute("Tags", v.TAGS, changeable=True),
    Attribute("Platform", v.NAME, changeable=True),
    Attribute("Requirements", v.EXPRESSION, changeable=True),
    Attribute("Rank", v.EXPRESSION, changeable=True),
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
    Attribute("Splittable", v.BOOLEAN, whole_submission=True),
    Attribute("NbEvents", whole(1, 10**15)),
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
    Attribute("MinSuccessFraction", v.FRACTION, whole_submission=True),
    *_unhonoured("Owner OwnerGroup OwnerDN User", "your token decides the owner and the group"),
    *_unhonoured("LogLevel DIRACSetup", "it is a setting of DIRAC's own software"),
    *_unhonoured("SitesList GridCE", "use Site or CEName"),
    *_unhonoured("SEList", "use OutputSE"),
    *_unhonoured("MaxNumberOfProcessors", "a job gets exactly NumberOfProcessors cores"),
    *_unhonoured("Email", "no mail is sent; Notify takes a Jabber address"),
    *_unhonoured("MyProxyServer", "use DelegatedCredential", "glite"),
    *_unhonoured("WholeNodes HostNumber NodeNumber", "use NodeGroups for several nodes", "glite"),
    *_unhonoured("PerusalFileEnable PerusalTimeInterval", "`logs` shows a running job's output", "glite"),
    *_unhonoured("DataRequirements DataAccessProtocol DataCatalog DataCatalogType", "use InputData", "glite"),
    *_unhonoured("InputSandboxBaseURI", "give whole URLs in InputSandbox", "glite"),
    *_unhonoured("OutputSandboxBaseDestURI OutputSandboxDestURI", "fetch files with `output`", "glite"),
    *_unhonoured("Prologue Epilogue", "call it from the Executable", "glite"),
    *_unhonoured("FuzzyRank", "the highest Rank wins", "glite"),
    *_unhonoured("AllowZippedISB", "sandboxes always travel as archives", "glite"),
    *_unhonoured("UserTags", "use JobGroup", "glite"),
    *_unhonoured("Packages", "no software is set up; ask for it with Tags", "alien"),
    *_unhonoured("ValidationCommand", "the exit code decides whether a job succeeded", "alien"),
    *_unhonoured("OutputArchive OutputErrorE", "use OutputSandbox or OutputData", "alien"),
    *_unhonoured("Output OutputFile", "use StdOutput, OutputSandbox or OutputData"),
    *_unhonoured("InputDataCollection InputBox", "name the files or a pattern in InputData", "alien"),
    *_unhonoured("InputDataList InputDataListFormat", "$DIRAC_WMS_INPUT_LIST names the list", "alien"),
    *_unhonoured("JDLVariables", "use Environment", "alien"),
    *_unhonoured("MergeOutputDir", "MergeOutputData goes to OutputPath", "alien"),
    *_unhonoured("Price", "use Priority"),
    *_unhonoured("GUIDFile", "the catalogue has no GUIDs", "alien"),
)

_SPELLINGS = {name.lower(): name for known in ATTRIBUTES for name in (known.name, *known.also.split())}
_KNOWN = {name.lower(): known for known in ATTRIBUTES for name in (known.name, *known.also.split())}
_ALIEN_SPELLINGS = frozenset({"ttl", "outputdir", "workdirectorysize", "splitmaxinputfilenumber", "cpucores"})


def lookup(name: str) -> Attribute | None:
    """The attribute that `name` means in any letter case. `Parameters.X` counts as `Parameters`."""
    name = name.lower()
    return _KNOWN.get(name.partition(".")[0] if name.startswith("parameter") else name)


def key(name: str) -> str:
    """The same string for all the names of one attribute: the canonical one, or lower case if unknown."""
    known = _KNOWN.get(name.lower())
    return known.name if known else name.lower()


def dialect_of(name: str) -> str:
    """The only dialect that has `name`, or ""."""
    known = lookup(name)
    return "alien" if name.lower() in _ALIEN_SPELLINGS else known.dialect if known else ""


def nearest(name: str) -> str:
    """The known name of which `name` looks like a misspelling, or ""."""
    close = difflib.get_close_matches(name.lower(), _SPELLINGS, n=1, cutoff=0.82) if len(name) < 50 else []
    return _SPELLINGS[close[0]] if close else ""
