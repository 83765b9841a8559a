"""Slurm, through sbatch, squeue, scancel, scontrol, sacctmgr and its completion log."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from dirac_wms.agents.batch.base import LOG_NAME, SCRIPT_NAME, BatchJob, JobRef, NoOptions, Status
from dirac_wms.agents.batch.command_line import Command, CommandLineSystem, chunks
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.batch.largest_node import set_by_site
from dirac_wms.agents.batch.runner import Result
from dirac_wms.agents.batch.slurm import listing, options, units
from dirac_wms.agents.batch.slurm.limits import Cluster
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.pilot_sizes import ResourceMinutes, Size, wall_within
from dirac_wms.wire.messages import NodeGroup, Resources

_SUBMITTED = re.compile(r"^Submitted batch job (\d+)(?: on cluster (\S+))?", re.MULTILINE)
# The controller may have acted on a request whose answer was lost.
_UNANSWERED = re.compile(r"timed out|Zero Bytes|Unexpected message|receive failure|Connection reset", re.I)
_HARMLESS = re.compile(r"Invalid job id specified|already completing or completed|already finished")
_VARIABLE = re.compile(r"^((?:SBATCH|SQUEUE|SCANCEL|SCONTROL)_\w+|SLURM_CLUSTERS)=(.*)", re.MULTILINE)


class System(CommandLineSystem[NoOptions]):
    """Several node groups make a heterogeneous job."""

    options_type = NoOptions
    prefix = "#SBATCH"
    max_node_groups = 16

    def __init__(self, settings: CeSettings) -> None:
        settings, self._site = options.read(settings)
        super().__init__(settings)
        self._queues = set(filter(None, settings.queue.split(",")))
        self._own_names: set[str] = set()
        self._in_federation = False

    def directives(self, job: BatchJob) -> list[str]:
        lines: list[str] = []
        for group in job.node_groups or (None,):
            lines += ["hetjob"] if lines else []
            lines += self._component(job, group)
        return lines

    def prologue(self, job: BatchJob) -> list[str]:
        # srun would inherit --export=NONE, and start the job's other processes with no variables at all.
        return [*super().prologue(job), *(["export SLURM_EXPORT_ENV=ALL"] if job.node_groups else [])]

    def submit_command(self, job: BatchJob) -> Command:
        self._own_names.add(job.name)
        asked = {*self._asked(job, job.node_groups[0] if job.node_groups else None), *options.REFUSED}
        asked.update(options.MEMORY if asked.intersection(options.MEMORY) else ())
        asked.update((*options.GPUS, "gres") if job.gpus or self._site.gpus else ())
        outranking = [name for name in self._variables if options.VARIABLES.get(name) in asked]
        # An argument outranks a variable in turn.
        words = ["sbatch", f"--job-name={job.name}", "--export=NONE", SCRIPT_NAME]
        return Command(_without(outranking, words))

    def parse_submit(self, result: Result) -> str | None:
        if found := _SUBMITTED.findall(result.stdout):
            return listing.batch_id(*found[-1])
        if _UNANSWERED.search(result.stderr):
            raise Uncertain(result.complaint)
        return None

    def id_key(self, batch_id: str) -> str:
        return batch_id.partition("@")[0]

    def status(self, jobs: Sequence[JobRef]) -> list[Status]:
        self._own_names = {job.name for job in jobs}
        return super().status(jobs)

    def status_commands(self, jobs: Sequence[JobRef]) -> list[Command]:
        places = {_cluster_of(job.batch_id) for job in jobs}.union(self._cluster_names or [""])
        commands = [self._squeue(sorted(places - {""}), "all")] if places - {""} else []
        if "" in places:
            commands.append(self._squeue([], "all", "--sibling" if self._in_federation else "--local"))
        return commands

    def parse_status(self, result: Result) -> Iterable[Status]:
        rows = list(listing.rows(result))
        self._in_federation |= any(row.state == listing.REVOKED for row in rows)
        # A revoked record alone says only that the job is on a sibling that we haven't heard from.
        known = {(row.number, row.name) for row in rows if row.state != listing.REVOKED}
        return (r.status() for r in rows if r.state != listing.REVOKED or (r.number, r.name) not in known)

    def cancel_commands(self, listed: Sequence[tuple[JobRef, Status]]) -> list[Command]:
        by_cluster = defaultdict(list)
        for _, status in listed:
            by_cluster[_cluster_of(status.batch_id)].append(status.batch_id)
        return [self.cancel_command(some) for ids in by_cluster.values() for some in chunks(ids)]

    def cancel_command(self, ids: Sequence[str]) -> Command:
        """They are all on one cluster."""
        place = [f"--clusters={cluster}"] if (cluster := _cluster_of(ids[0])) else []
        return Command(self._unfiltered(["scancel", *place, *map(self.id_key, ids)]))

    def is_harmless(self, complaint: str) -> bool:
        return bool(_HARMLESS.search(complaint))

    def count_listed(self, result: Result) -> int | None:
        # The default partition isn't known until the first count, and siblings' jobs wait for other CPUs.
        return self._waiting(result) if self._queues and not self._in_federation else None

    def count_queued(self) -> int:
        if not self._queues:
            self.count_cpus()
        return self._waiting(self._run(self._squeue(self._cluster_names, "PENDING", "--local")))

    def count_cpus(self) -> int:
        clusters = self._clusters()
        self._queues = {each["PartitionName"] for cluster in clusters for each in cluster.partitions}
        return sum(cluster.cpus() for cluster in clusters)

    def longest_seconds(self) -> int:
        """The least of them, so that a pilot suits each partition and cluster that it may go to."""
        clusters, default = self._clusters(), Size().replacing(set_by_site(self.settings))
        seconds = min((each for cluster in clusters for each in cluster.time_limits()), default=0)
        return wall_within(self._resource_minutes(clusters), default, seconds)

    def resource_minutes(self) -> ResourceMinutes:
        return self._resource_minutes(self._clusters())

    def _resource_minutes(self, clusters: Sequence[Cluster]) -> ResourceMinutes:
        return tuple(sorted({each for one in clusters for each in one.resource_minutes(self._site.gpu_type)}))

    def largest_node(self) -> Resources | None:
        grants = [each for cluster in self._clusters() for each in cluster.grants(self._site.gpu_type)]
        if not grants:
            return None
        return {
            "cores": max(each["cores"] for each in grants),
            "memory_mb": max(each["memory_mb"] for each in grants),
            "disk_mb": 0,
            "gpus": max(each["gpus"] for each in grants),
        }

    def events(self) -> list[Status] | None:
        # The log has only this cluster's jobs, and the others' would be asked about too seldom.
        return None if self._in_federation or self._cluster_names else super().events()

    def find_event_log(self) -> str:
        if self.settings.event_log:
            return self.settings.event_log
        try:
            config = self._cluster("").config
        except Rejected:
            return ""
        # It is written on the controller, and a login node often has no view of it.
        with contextlib.suppress(BatchError):
            path = config.get("JobCompLoc", "")
            if config.get("JobCompType") == "jobcomp/filetxt" and self.runner.size(path) is not None:
                return path
        return ""

    def parse_event(self, record: str) -> Status | None:
        return listing.ending(record)

    @cached_property
    def _variables(self) -> dict[str, str]:
        """Those that Slurm's commands read, which the account's profile may set too."""
        return dict(_VARIABLE.findall(self.runner.ask(["/usr/bin/env"])))

    @property
    def _placement(self) -> dict[str, str]:
        """sbatch's options, with the account's own for what the CE leaves open."""
        return options.from_variables(self._variables) | self._site.values

    @property
    def _cluster_names(self) -> list[str]:
        return [name for name in self._placement.get("clusters", "").lower().split(",") if name]

    def _clusters(self) -> list[Cluster]:
        if "all" in (names := self._cluster_names):
            known = self.runner.ask(["sacctmgr", "-nP", "show", "cluster", "format=Cluster,ControlHost"])
            names = re.findall(r"^([^|\s]+)\|\S+$", known, re.MULTILINE)
        return [self._cluster(name) for name in names or [""]]

    def _cluster(self, name: str) -> Cluster:
        def ask(words: Sequence[str]) -> str:
            return self.runner.ask(self._unfiltered(words))

        return Cluster(ask, name, self._placement, self.runner.user)

    def _squeue(self, clusters: Sequence[str], states: str, local_view: str = "") -> Command:
        # With no --array, the tasks of an array that wait share one line.
        view = f"--clusters={'all' if 'all' in clusters else ','.join(clusters)}" if clusters else local_view
        words = ["squeue", "-ah", view, f"--states={states}", listing.squeue_format(bool(clusters))]
        return Command(self._unfiltered(words))

    def _unfiltered(self, words: Sequence[str]) -> Sequence[str]:
        """A variable such as SQUEUE_PARTITION would hide our jobs, and SLURM_CLUSTERS would mean others."""
        prefixes = (f"{words[0].upper()}_", "SLURM_CLUSTERS")
        return _without([name for name in self._variables if name.startswith(prefixes)], words)

    def _waiting(self, result: Result) -> int:
        """Our own count whatever they wait for, or a limit on running jobs would let them pile up."""
        names = self._cluster_names
        counts: dict[tuple[str, str, str], int] = {}
        for row in listing.rows(result):
            is_on_cluster = not row.cluster or row.cluster in names or "all" in names
            if row.name in self._own_names:
                jobs = int(row.state == "PENDING" and not row.status().stuck)
            elif is_on_cluster and (not self._queues or self._queues.intersection(row.partitions.split(","))):
                jobs = row.jobs_that_want_cpus()
            else:
                continue
            # A job in a federation waits at each sibling.
            key = row.number, row.part, row.name
            counts[key] = max(jobs, counts.get(key, 0))
        return sum(counts.values())

    def _component(self, job: BatchJob, group: NodeGroup | None) -> list[str]:
        if group:
            size = [f"--nodes={group['nodes']}", f"--ntasks-per-node={group['processes']}"]
        else:
            size = ["--nodes=1", "--ntasks=1"]
        # Disk isn't asked for: --tmp is refused wherever nodes declare no TmpDisk, as most don't.
        return [
            *size,
            *(f"--{name}={options.quote(value)}" for name, value in self._asked(job, group).items()),
            *self._site.others,
            f"--job-name={job.name}",
            f"--chdir={options.quote(self.workdir(job))}",
            f"--output={LOG_NAME}",
            "--no-requeue",
            "--export=NONE",
        ]

    def _asked(self, job: BatchJob, group: NodeGroup | None) -> dict[str, str]:
        """The site's options, with the job's sizes in the form that the site uses, since it may insist."""
        site, asked = self._site, dict(self._site.values)
        if not group:
            asked["cpus-per-task"] = str(job.cores)
        elif selector := self.selector(group):
            asked["constraint"] = f"{selector}&{asked['constraint']}" if "constraint" in asked else selector
        if job.seconds:
            asked["time"] = str(math.ceil(job.seconds / 60))
        if gpus := job.gpus or site.gpus:
            count = f"{site.gpu_type}:{gpus}" if site.gpu_type else str(gpus)
            if form := next((name for name in options.GPUS if asked.pop(name, "")), ""):
                asked["gpus-per-node" if group else form] = count
            else:
                asked["gres"] = ",".join(filter(None, [f"gpu:{count}", asked.get("gres")]))
        form = next((name for name in options.MEMORY if name in asked), "mem")
        given = units.megabytes(asked.get(form, ""))
        # --mem=0 is all that the node has.
        if job.memory_mb and given != 0:
            shares = {"mem-per-cpu": group["processes"] if group else job.cores, "mem-per-gpu": gpus or 1}
            least = (given or 0) if form in shares else 0
            asked[form] = f"{max(least, math.ceil(job.memory_mb / shares.get(form, 1)))}M"
        return asked


def _cluster_of(batch_id: str) -> str:
    return batch_id.partition("@")[2]


def _without(variables: Sequence[str], words: Sequence[str]) -> Sequence[str]:
    return ["/usr/bin/env", *(f"-u{name}" for name in variables), *words] if variables else words
