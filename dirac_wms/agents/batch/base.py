"""What the agent needs of a batch system."""

import abc
import enum
import json
import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import msgspec

from dirac_wms.agents.batch import setup_script
from dirac_wms.agents.batch.errors import Rejected
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput
from dirac_wms.core.pilot_sizes import ResourceMinutes
from dirac_wms.core.settings import parse_settings
from dirac_wms.wire.messages import NodeGroup, Resources

# In a job's working directory. The log holds both standard output and standard error.
SCRIPT_NAME = "batch.sh"
LOG_NAME = "batch.log"
LOG_BYTES = 64 * 1024

# Matches what `new_name` gives.
NEW_NAME = r"dw[0-9a-f]{13}"

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,14}")
_RECOUNT_CPUS_SECONDS = 600


def new_name() -> str:
    """Unique, and short and plain enough for every system."""
    return f"dw{secrets.token_hex(7)[:13]}"


@dataclass(frozen=True, slots=True, kw_only=True)
class JobRef:
    """All that is needed to find a job again, in a later process too."""

    name: str
    folder: Path  # the job's own, on the agent's machine; absolute, and the caller makes and removes it
    batch_id: str = ""  # empty if unknown
    unix_account: str = ""  # empty is the CE's own


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchJob:
    """A resource that is 0 isn't asked for. With `node_groups`, memory and GPUs are for each node."""

    name: str
    folder: Path
    body: str  # POSIX sh, run once in the working directory
    # Put in the working directory under their base names. One may hold a token, so keep them private, and
    # keep their contents out of scripts, arguments and variables.
    files: tuple[Path, ...] = ()
    cores: int = 1  # on one node, or the total of `node_groups`
    memory_mb: int = 0
    disk_mb: int = 0
    gpus: int = 0
    seconds: int = 0  # wall time
    node_groups: tuple[NodeGroup, ...] = ()
    unix_account: str = ""

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise ValueError(f"{self.name!r} can't name a batch job")

    def ref(self, batch_id: str = "") -> JobRef:
        return JobRef(name=self.name, folder=self.folder, batch_id=batch_id, unix_account=self.unix_account)


class State(enum.Enum):
    QUEUED = "queued"  # held too
    RUNNING = "running"  # suspended and completing too
    UNKNOWN = "unknown"  # listed in a state that says nothing, so it counts as alive
    ENDED = "ended"
    MISSING = "missing"  # the system answered, and doesn't know the job


@dataclass(frozen=True, slots=True)
class Status:
    state: State
    batch_id: str = ""  # as `submit` returns it; this is how a job that was sought by name gets its id
    name: str = ""
    reason: str = ""  # in the system's own words
    exit_code: int | None = None  # only if the script exited by itself; never 0 for a cancelled job
    # Queued for a reason that waiting won't cure: held, over a limit on its size or time, or fit for no node.
    stuck: bool = False


@dataclass(frozen=True, slots=True)
class Load:
    queued: int  # everyone's jobs that wait in the CE's queue
    total_cpus: int  # 0 if unknown


class NoOptions(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    pass


OptionsT = TypeVar("OptionsT", bound=msgspec.Struct)


class BatchSystem(abc.ABC, Generic[OptionsT]):
    """Methods may be called from several threads at once. They fail only with a BatchError, and none
    waits much longer than `command_timeout_seconds` for any one answer.

    Making one contacts nothing, and raises BadInput for settings that can't work.
    """

    # The struct that the CE setting `options` fills. It is also the class's type argument.
    options_type: type[OptionsT]
    # The options for which an empty text is a value. For any other it means the default.
    may_be_empty: ClassVar[tuple[str, ...]] = ()
    # How many groups of nodes a job can ask for, which options may change. With 0, one node of any type.
    max_node_groups: int = 0
    # Whether a job can run in `BatchJob.folder` itself, as direct mode needs.
    shared_folder: ClassVar[bool] = False
    # Whether it honours `BatchJob.unix_account`.
    other_accounts: ClassVar[bool] = False

    def __init__(self, settings: CeSettings) -> None:
        self.settings = settings
        given = json.dumps(settings.options, ensure_ascii=False).encode()
        try:
            self.options = parse_settings(self.options_type, given, "options")
        except BadInput as error:
            raise BadInput(f"CE {settings.name}: {error}") from None
        for key, value in settings.options.items():
            if value == "" and (name := key.lower().replace("-", "_")) in self.may_be_empty:
                setattr(self.options, name, "")
        self._cpus = 0
        self._recount_at = 0.0
        # Whether the last poll showed that the agent's own account can't see other accounts' jobs.
        self.hides_jobs = False

    @abc.abstractmethod
    def preview(self, job: BatchJob) -> str:
        """The exact script or description that `submit` would send. It changes nothing."""

    @abc.abstractmethod
    def submit(self, job: BatchJob) -> str:
        """Delivers the files and returns the batch id. Raises Rejected or Uncertain."""

    @abc.abstractmethod
    def status(self, jobs: Sequence[JobRef]) -> list[Status]:
        """Of each, in order: by id, or by name where there is no id. A failed poll raises BatchError."""

    @abc.abstractmethod
    def cancel(self, jobs: Sequence[JobRef]) -> None:
        """Asks them to end, without waiting. Each has a batch id. One that is already gone is no error."""

    @abc.abstractmethod
    def count_queued(self) -> int:
        """Everyone's jobs that wait in the CE's queue, as far as the system shows them."""

    @abc.abstractmethod
    def count_cpus(self) -> int:
        """Of the CE's queue, or 0 if the system doesn't say."""

    @abc.abstractmethod
    def check_access(self) -> str:
        """Submits nothing. Returns a line on what answered and as whom, or raises BatchError."""

    @abc.abstractmethod
    def fetch_log(self, job: JobRef) -> str:
        """The last LOG_BYTES of the job's own output and errors, or nothing if there is none yet."""

    @abc.abstractmethod
    def clean(self, jobs: Sequence[JobRef]) -> None:
        """Removes what `submit` left outside these ended jobs' folders. It can be repeated."""

    def take_listed_count(self) -> int | None:
        """What `count_queued` would say, if the last poll has just shown it. Each poll's is given once."""
        return None

    def load(self) -> Load:
        if (queued := self.take_listed_count()) is None:
            queued = self.count_queued()
        if not self.settings.total_cpus and time.monotonic() >= self._recount_at:
            self._cpus = self.count_cpus()
            self._recount_at = time.monotonic() + _RECOUNT_CPUS_SECONDS
        return Load(queued, self.settings.total_cpus or self._cpus)

    def longest_seconds(self) -> int:
        """The queue's limit on wall time, or 0 if it has none or the system doesn't say."""
        return 0

    def resource_minutes(self) -> ResourceMinutes:
        """The limits that leave a large job less time than `longest_seconds`."""
        return ()

    def largest_node(self) -> Resources | None:
        """The most of each resource that one job can be granted in the CE's queue, or None if the system
        doesn't say. Each may come from another node, and a node that is busy or down still counts.

        Memory or disk of 0 is unknown. It may cost a command, so callers keep the answer for some minutes.
        """
        return None

    def advice(self, message: str) -> str:
        """What `doctor` should tell the site to try after this error, if the type knows."""
        return ""

    def events(self) -> list[Status] | None:
        """What the event log has gained since the last call, oldest first, or None if none is followed.

        It asks the scheduler nothing. It may cover other people's jobs, and may miss some of ours.
        """
        return None

    def id_key(self, batch_id: str) -> str:
        """The part of an id that is the same wherever the system prints it."""
        return batch_id

    def close(self) -> None:
        """Ends connections and interrupts commands, from any thread. Jobs go on."""

    def program(self, job: BatchJob) -> str:
        """The shell text to run in the working directory: the site's `setup`, then the job's body."""
        body, setup = f"{job.body.rstrip()}\n", self.settings.setup.strip()
        return setup_script.before_the_job(setup) + body if setup else body

    def selector(self, group: NodeGroup) -> str:
        """The system's own words for the group's node type, which come from the settings and never a job."""
        if not group["type"]:
            return ""
        for name, node_type in self.settings.node_types.items():
            if name.lower() == group["type"].lower():
                return node_type.selector or name
        raise Rejected(f"CE {self.settings.name} has no node type {group['type'][:100]!r}")
