"""Torque, and the commands with which Slurm imitates it."""

from collections.abc import Mapping
from typing import ClassVar

from dirac_wms.agents.batch.base import BatchJob
from dirac_wms.agents.batch.fixed_requests import bounded
from dirac_wms.agents.batch.pbs.family import PbsFamily, first_node
from dirac_wms.agents.batch.pbs.qstat import megabytes, number
from dirac_wms.agents.settings import CeSettings

_PROPERTY = r"[A-Za-z][\w.-]*"


class System(PbsFamily):
    causes: ClassVar[Mapping[int, str]] = {
        -1: "it could not be started",
        -2: "it could not be started",
        -3: "it could not be started",
        -9: "its output file could not be made",
        -10: "over its memory limit",
        -11: "over its wall time limit",
        -12: "over its CPU time limit",
    }

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(settings)
        self.check_selectors(rf"{_PROPERTY}(:{_PROPERTY})*", "bigmem:infiniband")

    def within(self, settings: CeSettings, asked: Mapping[str, str]) -> CeSettings:
        if "mem" in asked:
            settings = bounded(settings, memory_mb=megabytes(asked["mem"]))
        if "nodes" not in asked:
            return settings
        node = first_node(asked["nodes"])
        return bounded(
            settings,
            cores=number(node.get("ppn", "")) or settings.slots or 1,
            gpus=number(node["gpus"]) if "gpus" in node else settings.gpus or 0,
        )

    def resources(self, job: BatchJob) -> list[str]:
        gpus = f":gpus={job.gpus}" if job.gpus else ""
        groups = [
            f"{group['nodes']}:ppn={group['processes']}{gpus}:{self.selector(group)}".rstrip(":")
            for group in job.node_groups
        ]
        nodes = "+".join(groups) or f"1:ppn={job.cores}{gpus}"
        # mem is for the whole job. pmem would hold each process to an equal share of its node's.
        memory_mb = job.memory_mb * (sum(group["nodes"] for group in job.node_groups) or 1)
        return [f"nodes={nodes}", *([f"mem={memory_mb}mb"] if memory_mb else [])]
