"""PBS Pro and OpenPBS."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from dirac_wms.agents.batch.base import BatchJob, JobRef, State, Status
from dirac_wms.agents.batch.errors import BatchError
from dirac_wms.agents.batch.fixed_requests import bounded
from dirac_wms.agents.batch.pbs.family import MAX_IDS, PbsFamily, first_node
from dirac_wms.agents.batch.pbs.qstat import megabytes, number
from dirac_wms.agents.settings import CeSettings

_RESOURCE = r"[A-Za-z][\w-]*(=[\w.-]+)?"


class System(PbsFamily):
    causes: ClassVar[Mapping[int, str]] = {
        -1: "it could not be started",
        -2: "it could not be started",
        -3: "it could not be started",
        -26: "over its virtual memory limit",
        -27: "over its memory limit",
        -28: "over its CPU time limit",
        -29: "over its wall time limit",
    }

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(settings)
        self.check_selectors(rf"{_RESOURCE}(:{_RESOURCE})*", "model=skylake")

    def within(self, settings: CeSettings, asked: Mapping[str, str]) -> CeSettings:
        if "select" not in asked:
            return settings
        # For what it leaves out the queue has a default, which only the site's setting can tell.
        chunk = first_node(asked["select"])
        return bounded(
            settings,
            cores=number(chunk.get("ncpus", "")) or settings.slots or 1,
            memory_mb=megabytes(chunk.get("mem", "")),
            gpus=number(chunk["ngpus"]) if "ngpus" in chunk else settings.gpus or 0,
        )

    def resources(self, job: BatchJob) -> list[str]:
        each = f":mem={job.memory_mb}mb" if job.memory_mb else ""
        each += f":ngpus={job.gpus}" if job.gpus else ""
        if not job.node_groups:
            return [f"select=1:ncpus={job.cores}{each}"]
        chunks = []
        for group in job.node_groups:
            wanted = filter(None, self.selector(group).split(":"))
            kind = "".join(f":{part}" if "=" in part else f":{part}=true" for part in wanted)
            processes = group["processes"]
            chunks.append(f"{group['nodes']}:ncpus={processes}:mpiprocs={processes}{each}{kind}")
        # Otherwise several chunks may share a node.
        return [f"select={'+'.join(chunks)}", "place=scatter"]

    def status(self, jobs: Sequence[JobRef]) -> list[Status]:
        found = super().status(jobs)
        # On a server that keeps no history, -x lists nothing and still exits with 0. So it is only used
        # for jobs that the server has just called finished.
        ended = [each.batch_id for each in found if each.state is State.ENDED and not each.name]
        history = self._history(ended[:MAX_IDS]) if ended else {}
        pairs = zip(jobs, found, strict=True)
        return [history.get((self.id_key(each.batch_id), job.name), each) for job, each in pairs]

    def _history(self, ids: Sequence[str]) -> dict[tuple[str, str], Status]:
        try:
            listed = self.parse_status(self.runner.run(["qstat", "-x", "-f", *ids]))
        except BatchError:  # they have ended all the same
            return {}
        # One that ended on another server stays in the state M here.
        return {(self.id_key(it.batch_id), it.name): it for it in listed if it.state is State.ENDED}
