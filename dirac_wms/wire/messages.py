"""The pilot's protocol: one call, `sync`, and routes for files that are too large to ride in it.

A call states everything that the pilot holds, and the reply states what the database makes of that.
So any call can be repeated or abandoned, and the server keeps nothing between calls:

- An attempt that is open but not in `holding` is sent again. That mends a lost reply.
- An attempt in `holding` that is no longer open is named in `stop`. That is a kill, a hold or a lost lease.
- A reply acknowledges every report in its call. Until then the pilot repeats them, and goes on
  listing their attempts in `holding`.

A pilot has one call in flight. To report while a call is held, it closes that connection unread.
Every call renews the lease that all of the pilot's attempts share.
"""

from typing import Literal, TypedDict, Union

from dirac_wms.wire.checkpoints import Checkpointing
from dirac_wms.wire.live import LiveReply, LiveRequest
from dirac_wms.wire.shared import Places
from dirac_wms.wire.staging import Fault, Merge, Stored

PROTOCOL = 1
# Which fields of an assignment a pilot heeds. Any server takes any level, and gives a pilot no job that
# needs a higher one. 1 added `places` and the limits on elapsed time.
# 2 added merging by format, `steps`, `unpack`, `input_list`, `job_info` and variables in an executable.
# 3 added checks of uploads, tokens for single files, and inputs that are known only by Adler-32.
# 4 added checkpoints.
LEVEL = 4

SYNC_PATH = "/api/v1/sync"
# GET: an archive that the attempt's assignment names. 404 when the store has lost it.
INPUT_PATH = "/api/v1/attempts/{job}/{attempt}/inputs/{sha256}"
# PUT: a file for the attempt's final report. 409 `stale_attempt` refuses an `output` that is too late.
UPLOAD_PATH = "/api/v1/attempts/{job}/{attempt}/files/{kind}/{sha256}"
# Both routes take the pilot's token, and the attempt's key in this header.
KEY_HEADER = "X-Attempt-Key"

# A file up to this size rides in its report. One call carries at most CALL_BYTES of such files.
INLINE_BYTES = 32 * 1024
CALL_BYTES = 4 * 1024 * 1024
# The end of a running payload's log that a peek returns.
PEEK_BYTES = 1024 * 1024
ERROR_LINE_CHARACTERS = 1000

AttemptId = tuple[int, int]  # job id and attempt number
Attribute = Union[bool, int, float, str, list[str]]
# A `summary` is what a merge did, as `staging.MergeSummary` in JSON.
FileKind = Literal["stdout", "stderr", "output", "summary"]
Outcome = Literal[
    "succeeded",  # exit code 0, and all output is here
    "failed",  # the payload's fault: exit code, signal, a limit, no such executable, missing output
    "lost",  # our fault or the node's: input that is gone or damaged, a full disk
    "unavailable",  # storage is down, full or refuses the server, so a file may yet be moved later
    "unfit",  # the node couldn't give the job its account, sandbox or container, so it never started
    "evicted",  # the pilot was told to leave, or ran out of time, while the payload ran
    "returned",  # handed back without having started
    "refused",  # likewise, in direct mode, but it may be this job that the CE can't take
    "stopped",  # named in `stop`
]


class Resources(TypedDict):
    cores: int
    memory_mb: int
    disk_mb: int
    gpus: int


class _Node(TypedDict):
    host: str
    total: Resources
    # Model, CPU (MHz), Platform, HasApptainer, Isolation (what works here), and what scripts advertise.
    attributes: dict[str, Attribute]


class Node(_Node, total=False):
    """What a pilot has in all. The server adds the site's name, tags and attributes from the CE."""

    expressions: dict[str, str]  # attributes that scripts gave as ClassAd text, such as GLIDEIN_Start
    level: int  # the pilot's LEVEL; absent is 0
    withdrawn: list[str]  # attributes of the CE that scripts have deleted


class Usage(TypedDict):
    job: int
    attempt: int
    memory_mb: float  # the peak so far
    cpu_seconds: float
    wall_seconds: float


class File(TypedDict, total=False):
    """`data` in base64, or the `sha256` of an upload. An `output` is a sandbox archive."""

    data: str
    sha256: str


class _Report(TypedDict):
    job: int
    attempt: int
    key: str
    # started: the payload runs. exited: it exited with 0 and uploads have begun. ended: the last report,
    # which implies those two where they apply, so they may be left out. log: the answer to a peek.
    # `exited` comes again with a `message` if storage is unavailable, while the pilot keeps trying.
    # submitted, in direct mode only: the job is in the local queue, under `batch_id`. A
    # `message` says what holds it there.
    event: Literal["submitted", "started", "exited", "ended", "log"]


class Report(_Report, total=False):
    batch_id: str  # in direct mode, with any event
    node: Node  # likewise: where the attempt runs
    outcome: Outcome
    pause_seconds: float  # with `refused`: how long the CE now takes no jobs
    message: str  # the first cause in plain words; the same words for the same cause, so that they group
    # (With `succeeded`, only a merge has one, which says what it did.)
    error_line: str  # with `failed`: the line of standard error that tells why
    limit: Literal["memory", "wall", "elapsed", "cpu", "disk"]  # with `failed`: the job's own that stopped it
    exit_code: int  # 128 + N after signal N; absent if the payload never ran
    signal: int  # that ended the payload, with 128 added if it dumped core
    wall_seconds: float
    cpu_seconds: float
    memory_mb: float  # the peak
    files: dict[FileKind, File]  # empty files are left out
    stored: list[Stored]  # output data, and the `output` archive if it stayed at the site
    faults: list[Fault]  # met while staging in, whatever the outcome


class _SyncRequest(TypedDict):
    protocol: int
    sequence: int  # grows with every call, repeats too; a call overtaken by a later one gets no jobs
    holding: list[AttemptId]
    reports: list[Report]


class SyncRequest(_SyncRequest, total=False):
    node: Node  # until a call that carried it is answered
    free: Resources  # less what running and unstarted attempts need, never below 0; absent: send no jobs
    # In direct mode, instead of `free`: send up to this many jobs, each of which fits the CE by itself.
    batch_slots: int
    seconds_left: float  # absent: no deadline
    unstarted: int  # attempts held that wait for a slot
    stopping: list[AttemptId]  # held attempts already named in `stop`, which needn't end a held call
    wait_seconds: float  # with no reports and nothing to say, hold the call for up to this long
    usage: list[Usage]  # of running payloads, while the last reply had `wants_usage`
    live: LiveRequest
    leaving: str  # the last call, and why; attempts that are still open are lost


class Input(TypedDict):
    name: str  # as written in the JDL, for messages
    sha256: str  # a sandbox archive, to unpack in the attempt's folder


class NodeGroup(TypedDict):
    type: str  # one that the site declares, or empty for any
    nodes: int
    processes: int  # on each


class Step(TypedDict):
    """A program to run before or after the executable. The fields are as in an assignment."""

    name: str  # Prologue, Epilogue or ValidationCommand
    executable: str
    shipped: bool
    arguments: list[str]
    shell_arguments: str


class InputList(TypedDict):
    name: str  # in the attempt's folder
    xml: bool  # AliEn's collection, or else one path a line


class _Assignment(TypedDict):
    job: int
    attempt: int
    key: str
    # If it was shipped, its base name and `shipped`. Otherwise a file of that name in the attempt's
    # folder, an absolute path, or a name on PATH.
    executable: str
    cores: int


class Assignment(_Assignment, total=False):
    """Absent fields are empty or zero."""

    shipped: bool
    arguments: list[str]
    shell_arguments: str  # the rest of a POSIX shell command line, instead of `arguments`
    steps: list[Step]
    environment: dict[str, str]
    stdin: str
    stdout: str  # default std.out; it may equal `stderr`, and both are then sent as `stdout`
    stderr: str  # default std.err
    direct_logs: list[FileKind]  # earlier attempts read these too early, so they go through no pipe
    inputs: list[Input]
    unpack: list[str]  # names and globs of inputs; each tar file among them is unpacked beside itself
    input_list: InputList
    job_info: str  # the text of job.info
    outputs: list[str]  # files, folders and globs; only a glob may match nothing
    memory_mb: int
    disk_mb: int
    gpus: int
    wall_seconds: int
    cpu_limit_seconds: int
    elapsed_limit_seconds: int  # unlike `wall_seconds`, this and the next count while it is suspended
    elapsed_warning_seconds: int  # it is then sent SIGUSR1
    places: Places
    stage_in: bool  # it has inputs to ask for, as `staging` describes
    output_data: list[str]  # files and globs to stage out after a success
    keep_output: bool  # after a success the `output` archive is staged out too, and left out of `files`
    merge: Merge
    merged: bool  # a merge will read its output, so its globs pass over the inputs that it left unchanged
    owner: str
    group: str
    isolate: bool  # keep it apart from other jobs and from the pilot, in the way that the site has
    container: str  # the image that it runs in
    stands_for: AttemptId  # it remakes that attempt's output, so its payload is told that job id and number
    credential: bool  # it is to have its owner's delegated credential
    checkpoint: Checkpointing  # its limits on time then hold for all the work that leads to its result
    # In direct mode only. With `node_groups`, `cores` is their total, and memory is for each node.
    expected_seconds: int
    node_groups: list[NodeGroup]


def output_limit(job: Assignment, max_sandbox_bytes: int) -> int:
    """For its output and each log. A merge holds those of many jobs, so it has a larger one."""
    return max(max_sandbox_bytes, job["merge"].get("max_bytes", 0)) if "merge" in job else max_sandbox_bytes


class _SyncReply(TypedDict):
    # Jobs beyond `free` are work taken ahead: start them as slots come free, or hand them back soon.
    jobs: list[Assignment]
    stop: list[AttemptId]
    peek: list[AttemptId]  # answer each with a `log` report of stdout and stderr
    lease_seconds: float  # call at least three times in this period; the server holds for at most a third
    max_sandbox_bytes: int


class SyncReply(_SyncReply, total=False):
    retire: str  # why the pilot should leave as soon as it holds nothing
    stay: bool  # a job will start here once a limit has room, so the pilot doesn't count as idle
    wants_usage: bool  # a PREEMPT expression applies, so call soon after a payload's memory has grown
    live: LiveReply
