"""One job after expansion, in the terms that the services use. The JDL reader makes these."""

from dataclasses import dataclass
from typing import NamedTuple

from dirac_wms.core.metadata import Value


class NodeGroup(NamedTuple):
    type: str  # empty for any
    nodes: int
    processes: int  # on each


@dataclass(frozen=True, slots=True)
class Needs:
    """All that matching can see of a job. One owner's jobs with equal needs share a grid queue."""

    cores: int = 1
    memory_mb: int = 0  # 0 is "not given", here and in the next four
    disk_mb: int = 0
    gpus: int = 0
    wall_seconds: int = 0
    expected_seconds: int = 0  # CPUTime, a hint
    time_is_computed: bool = False  # `expected_seconds` comes from CPUPerEvent, so it is more than a hint
    priority: int = 1
    job_type: str = "User"
    sites: tuple[str, ...] = ()  # sorted; empty is anywhere
    banned_sites: tuple[str, ...] = ()
    ce_name: str = ""  # `site/ce`, or a site
    tags: tuple[str, ...] = ()  # sorted, in lower case, without those that stand for resources
    platform: str = ""
    requirements: str = ""  # ClassAd text printed from our syntax tree; empty is true
    rank: str = ""
    # The job's other attributes that an expression refers to, directly or not: (name, ClassAd text).
    attributes: tuple[tuple[str, str], ...] = ()
    # With these, `cores` is their total, and memory, disk and GPUs are for each node.
    node_groups: tuple[NodeGroup, ...] = ()
    container: bool = False
    credential: bool = False  # DelegatedCredential
    cpu_limit_seconds: int = 0
    checkpoints: bool = False  # then its times are for all of its work, and no pilot need have them
    file_system: str = ""  # SharedFileSystem
    pilot_level: int = 0  # the lowest that heeds all of its assignment, as `wire.messages` numbers them
    # The server adds these. A CE must be close to one storage element of each set, to reach the input data.
    storage: tuple[tuple[str, ...], ...] = ()
    parent_id: int = 0  # only with one of the next two
    max_running: int = 0
    speculates: bool = False
    limit_growth: int = 0  # 0 is the server's setting
    avoid: str = ""  # `site/host` of the node that failed it, which other nodes go before until `avoid_until`
    avoid_until: int = 0
    # (`site/ce`, `scheme://host`): it couldn't fetch such a URL, and is avoided until `unreachable_until`.
    unreachable: tuple[tuple[str, str], ...] = ()
    unreachable_until: int = 0
    policy_names: int = 0  # `attributes` covers this many of the names that policies have ever read


class Label(NamedTuple):
    """What lists show of a job."""

    name: str
    group: str
    job_type: str


@dataclass(frozen=True, slots=True)
class Retries:
    payload: int = 0  # RetryCount
    shallow: int = 5  # ShallowRetryCount


class NodeOutput(NamedTuple):
    """A file in the output sandbox of another node of the same DAG."""

    node: int
    name: str


# The attributes that name programs to run around the Executable.
STEPS = ("Prologue", "Epilogue", "ValidationCommand")
# DIRAC's wrapper describes the job in this file. A job that names it as an output is given one.
JOB_INFO = "job.info"


class Step(NamedTuple):
    name: str  # one of STEPS
    executable: str
    arguments: tuple[str, ...] = ()
    shell_arguments: str = ""


@dataclass(frozen=True, slots=True)
class Payload:
    """What a pilot runs, and the files that go in and out. Every placeholder is filled."""

    executable: str  # as written
    arguments: tuple[str, ...] = ()
    # Set instead of `arguments` when the command line needs a shell. Filled values are already quoted.
    shell_arguments: str = ""
    environment: tuple[tuple[str, str], ...] = ()
    stdin: str = ""
    stdout: str = "std.out"
    stderr: str = "std.err"
    input_sandbox: tuple[str, ...] = ()  # files, folders and globs on the submitting machine, as written
    remote_inputs: tuple[str, ...] = ()  # sandbox entries that are `LFN:/...` or a URL
    node_inputs: tuple[NodeOutput, ...] = ()
    output_sandbox: tuple[str, ...] = ()
    input_data: tuple[str, ...] = ()  # logical names or patterns, without `LFN:`
    output_data: tuple[str, ...] = ()
    output_se: tuple[str, ...] = ()
    output_path: str = ""
    output_subfolder: str = ""  # below that, where subjobs would otherwise share a name
    cpu_limit_seconds: int = 0
    elapsed_limit_seconds: int = 0
    elapsed_warning_seconds: int = 0
    # On the shared file system. A stream's path may be relative to the working directory.
    working_directory: str = ""
    stdin_path: str = ""
    stdout_path: str = ""
    stderr_path: str = ""
    container: str = ""
    credential: bool = False  # DelegatedCredential
    first_event: int | None = None
    events: int | None = None
    # Prefix of this job's keys in a submission's inputs: the folder of a node's own JDL file, else empty.
    folder: str = ""
    steps: tuple[Step, ...] = ()
    unpack: tuple[str, ...] = ()  # with UnpackInputSandbox, the base names of the sandbox's entries
    input_list: str = ""  # InputDataList
    input_list_format: str = ""
    input_query: str = ""  # InputDataQuery, unless a split has applied it already
    output_metadata: tuple[tuple[str, Value], ...] = ()
    inherits_metadata: bool = False
    required_metadata: tuple[str, ...] = ()  # with these keys, it inherits no others
    checkpoint_files: tuple[str, ...] = ()
    checkpoint_exit_code: int = 0
    withheld_metadata: tuple[str, ...] = ()  # a merge doesn't inherit these, which its subjobs replaced

    @property
    def local_names(self) -> tuple[str, ...]:
        """All that it may take from the submitting machine: its sandbox entries and its programs."""
        return (*self.input_sandbox, self.executable, *[step.executable for step in self.steps])


@dataclass(frozen=True, slots=True)
class MergeRule:
    fan_in: int = 0  # MergeFanIn; 0 is one merge of everything
    min_success_fraction: float = 1.0
