"""The cores, memory and disk that this process was given, by its batch system and by the kernel."""

from __future__ import annotations

import os
import resource
from collections.abc import Iterator, Mapping

from dirac_wms.pilot.host import cgroups
from dirac_wms.pilot.host.batch_facts import ad_value, feature, number, text_of

MB = 1024 * 1024


def cores(environment: Mapping[str, str], asked: int | None = None) -> int:
    """`asked` is what a batch job asked for."""
    limits = list(filter(None, (asked, *_stated_cores(environment), cgroups.cpu_limit())))
    allowed = len(os.sched_getaffinity(0))
    # A batch system may give out more slots than a node has CPUs, and then pins nobody.
    if not limits or allowed < _node_cpus():
        limits.append(allowed)
    return min(limits)


def memory_mb(environment: Mapping[str, str], asked: int | None = None, share_for_cores: int = 0) -> int:
    """If nothing says how much, it is the share of the node that goes with that many cores, or all of it."""
    whole = _node_memory_mb()
    limit = min(whole, cgroups.memory_limit_bytes() // MB or whole)
    if stated := list(filter(None, (asked, *_stated_memory_mb(environment)))):
        return min(limit, *stated)
    # A limit of most of the node is for all of its jobs together, as Kubernetes has one above its Pods.
    if not share_for_cores or limit <= whole // 2:
        return limit
    return min(limit, _process_limit_mb(environment) or whole * share_for_cores // _node_cpus())


def disk_mb(environment: Mapping[str, str], otherwise: int) -> int:
    slot_kb = number(ad_value(text_of(environment.get("_CONDOR_MACHINE_AD", "")), "Disk"))
    stated = (slot_kb // 1024, feature(environment, "JOBFEATURES", "scratch_limit_bytes") // MB)
    return min([otherwise, *filter(None, stated)])


def _stated_cores(environment: Mapping[str, str]) -> Iterator[int]:
    """0 where a system says nothing. Names as common as NCPUS count only inside that system's jobs."""
    yield number(environment.get("SLURM_CPUS_ON_NODE", ""))
    yield number(ad_value(text_of(environment.get("_CONDOR_MACHINE_AD", "")), "Cpus"))
    if "SGE_JOB_SPOOL_DIR" in environment:
        yield number(environment.get("NSLOTS", ""))
    if "PBS_JOBID" in environment:
        yield number(environment.get("PBS_NUM_PPN") or environment.get("NCPUS", ""))
    # Each host and its slots. The job's script runs on the first.
    yield from map(number, environment.get("LSB_MCPU_HOSTS", "").split()[1:2])
    yield number(environment.get("LSB_DJOB_NUMPROC", ""))
    yield feature(environment, "JOBFEATURES", "allocated_cpu")
    # The pilot of a grid CE is another pilot's payload.
    yield number(environment.get("DIRAC_WMS_CORES", ""))


def _stated_memory_mb(environment: Mapping[str, str]) -> Iterator[int]:
    yield number(environment.get("SLURM_MEM_PER_NODE", ""))
    for each, count in (("PER_CPU", "CPUS"), ("PER_GPU", "GPUS")):
        size = number(environment.get(f"SLURM_MEM_{each}", ""))
        yield size * number(environment.get(f"SLURM_{count}_ON_NODE", ""))
    yield number(ad_value(text_of(environment.get("_CONDOR_MACHINE_AD", "")), "Memory"))
    if "SGE_JOB_SPOOL_DIR" in environment:
        # This is h_vmem for all of the job's slots, and Grid Engine holds the sum of its processes to it.
        yield _rlimit_mb(resource.RLIMIT_AS)
    yield feature(environment, "JOBFEATURES", "max_rss_bytes") // MB
    yield number(environment.get("DIRAC_WMS_POD_MEMORY_MB", ""))


def _process_limit_mb(environment: Mapping[str, str]) -> int:
    """A queue's default shows only there. It may be for each task, so it says nothing against a request."""
    systems = ("PBS_JOBID", "LSB_JOBID", "SGE_JOB_SPOOL_DIR")
    return _rlimit_mb(resource.RLIMIT_RSS) if any(name in environment for name in systems) else 0


def _rlimit_mb(kind: int) -> int:
    most = resource.getrlimit(kind)[1]
    return 0 if most == resource.RLIM_INFINITY else most // MB


def _node_cpus() -> int:
    return os.sysconf("SC_NPROCESSORS_ONLN")


def _node_memory_mb() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MB
