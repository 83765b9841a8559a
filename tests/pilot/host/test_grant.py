"""The cores, memory and GPUs that a pilot takes itself to have been given."""

import os
import resource
from pathlib import Path

import pytest

from dirac_wms.pilot.host import cgroups, grant
from dirac_wms.pilot.host.gpus import Gpus
from tests.pilot.scripted import shell, until

GB = 1 << 30


def lay_out(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def node(monkeypatch, tmp_path):
    """Of 64 CPUs and 128,000 MB, with no limit."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(grant, "_node_cpus", lambda: 64)
    monkeypatch.setattr(grant, "_node_memory_mb", lambda: 128_000)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(cgroups, "cpu_limit", lambda: 0)
    monkeypatch.setattr(cgroups, "memory_limit_bytes", lambda: 0)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    return monkeypatch


def offer(environment, cores=8, memory_mb=None):
    cores = grant.cores(environment, cores)
    return cores, grant.memory_mb(environment, memory_mb, cores)


@pytest.mark.parametrize(
    ("environment", "files", "offered"),
    [
        ({}, {}, (8, 16_000)),
        ({"NCPUS": "1", "NSLOTS": "1"}, {}, (8, 16_000)),
        ({"SLURM_CPUS_ON_NODE": "64", "SLURM_MEM_PER_NODE": "0"}, {}, (8, 16_000)),
        ({"SLURM_CPUS_ON_NODE": "4", "SLURM_MEM_PER_NODE": "30000"}, {}, (4, 30_000)),
        ({"SLURM_CPUS_ON_NODE": "4", "SLURM_MEM_PER_CPU": "500"}, {}, (4, 2000)),
        ({"SLURM_GPUS_ON_NODE": "2", "SLURM_MEM_PER_GPU": "700"}, {}, (8, 1400)),
        (
            {"_CONDOR_MACHINE_AD": "ad"},
            {"ad": "TotalCpus = 64\nCpus = 2\nTotalMemory = 9\nMemory = 128\n"},
            (2, 128),
        ),
        ({"SGE_JOB_SPOOL_DIR": "/", "NSLOTS": "1"}, {}, (1, 2000)),
        ({"PBS_JOBID": "1", "NCPUS": "3"}, {}, (3, 6000)),
        ({"PBS_JOBID": "1", "PBS_NUM_PPN": "2"}, {}, (2, 4000)),
        ({"LSB_MCPU_HOSTS": "a 3 b 5", "LSB_DJOB_NUMPROC": "8"}, {}, (3, 6000)),
        ({"JOBFEATURES": "."}, {"allocated_cpu": "2\n", "max_rss_bytes": f"{3 * GB}\n"}, (2, 3072)),
    ],
)
def test_each_batch_system_is_believed(node, environment, files, offered):
    lay_out(Path(), files)
    assert offer(environment) == offered


def test_no_more_is_offered_than_was_asked_for_or_than_the_node_has(node):
    assert offer({"SLURM_MEM_PER_NODE": "9000"}, memory_mb=5000) == (8, 5000)
    assert offer({"SLURM_MEM_PER_NODE": "4000"}, memory_mb=5000) == (8, 4000)
    assert offer({}, memory_mb=500_000) == (8, 128_000)
    assert (grant.cores({}), grant.memory_mb({})) == (64, 128_000)


def test_the_kernels_limits_count(node):
    node.setattr(os, "sched_getaffinity", lambda _: range(4))
    assert offer({"SLURM_CPUS_ON_NODE": "8"}) == (4, 8000)
    node.setattr(cgroups, "cpu_limit", lambda: 1)
    node.setattr(cgroups, "memory_limit_bytes", lambda: 5 * GB)
    assert (offer({}), offer({}, memory_mb=6000)) == ((1, 5120), (1, 5120))
    node.setattr(cgroups, "memory_limit_bytes", lambda: 120 * GB)
    assert offer({}) == (1, 2000)
    node.setattr(resource, "getrlimit", lambda _: (GB, GB))
    assert (offer({})[1], offer({"LSB_JOBID": "1"})[1]) == (2000, 1024)
    assert offer({"SGE_JOB_SPOOL_DIR": "/"}, memory_mb=6000)[1] == 1024


@pytest.mark.parametrize(
    ("groups", "mounts", "files"),
    [
        (
            "0::/pods/pod/box",
            ["/ FS rw - cgroup2 cgroup2 rw"],
            {
                "pods/memory.max": f"{9 * GB}\n",
                "pods/pod/memory.max": f"{2 * GB}\n",
                "pods/pod/cpu.max": "250000 100000\n",
                "pods/pod/box/memory.max": "max\n",
                "pods/pod/box/cpu.max": "max 100000\n",
            },
        ),
        (
            "0::/",
            ["/ FS rw - cgroup2 cgroup2 rw"],
            {"memory.max": f"{2 * GB}\n", "cpu.max": "300000 100000\n"},
        ),
        (
            "4:memory:/pod/box\n2:cpu,cpuacct:/pod/box\n0::/",
            ["/pod/box FS/m rw - cgroup cgroup rw,memory", "/ FS/c rw - cgroup cgroup rw,cpu,cpuacct"],
            {
                "m/memory.limit_in_bytes": "9223372036854771712\n",
                "m/memory.stat": f"rss 0\nhierarchical_memory_limit {2 * GB}\n",
                "c/pod/cpu.cfs_quota_us": "150000\n",
                "c/pod/cpu.cfs_period_us": "50000\n",
                "c/pod/box/cpu.cfs_quota_us": "-1\n",
                "c/pod/box/cpu.cfs_period_us": "100000\n",
            },
        ),
    ],
    ids=["version 2", "version 2 in a container", "version 1"],
)
def test_the_tightest_limit_of_the_groups_above_is_found(tmp_path, groups, mounts, files):
    table = "".join(f"30 24 0:26 {line.replace('FS', f'{tmp_path}/fs')}\n" for line in mounts)
    lay_out(tmp_path, {"cgroup": groups, "mountinfo": table})
    lay_out(tmp_path / "fs", files)
    assert (cgroups.memory_limit_bytes(str(tmp_path)), cgroups.cpu_limit(str(tmp_path))) == (2 * GB, 3)


def fitted(vendor, count):
    if vendor == "nvidia":
        return {f"dev/nvidia{number}": "" for number in (*range(count), "ctl")}
    nodes = [f"renderD{128 + number}" for number in range(count)]
    code = {"amd": "0x1002\n", "intel": "0x8086\n"}[vendor]
    return {
        **({"dev/kfd": ""} if vendor == "amd" else {}),
        **{f"dev/dri/{name}": "" for name in nodes},
        **{f"sys/class/drm/{name}/device/vendor": code for name in nodes},
    }


CUDA, ROCR, HIP, MASK = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)
SLURMS = dict.fromkeys((CUDA, ROCR, MASK, "GPU_DEVICE_ORDINAL"), "1,2")


@pytest.mark.parametrize(
    ("environment", "files", "variable", "names", "option"),
    [
        ({CUDA: "GPU-8f6a,MIG-1c2d"}, {}, CUDA, "GPU-8f6a,MIG-1c2d", "--nv"),
        ({CUDA: "3,-1,2"}, {}, CUDA, "3", "--nv"),
        ({CUDA: "NoDevFiles"}, fitted("nvidia", 4), CUDA, "", "--nv"),
        (SLURMS, {**fitted("nvidia", 4), **fitted("intel", 1)}, CUDA, "1,2", "--nv"),
        (SLURMS, fitted("amd", 4), ROCR, "1,2", "--rocm"),
        (SLURMS, fitted("intel", 4), MASK, "1,2", "/dev/dri"),
        ({ROCR: "2,3"}, {}, ROCR, "2,3", "--rocm"),
        ({ROCR: "4,5,6", HIP: "2,0"}, {}, ROCR, "6,4", "--rocm"),
        ({ROCR: "2,3", CUDA: "0,1"}, fitted("amd", 4), ROCR, "2,3", "--rocm"),
        ({HIP: "3"}, {}, ROCR, "3", "--rocm"),
        ({CUDA: "3"}, fitted("amd", 4), ROCR, "3", "--rocm"),
        ({MASK: "0.1,1.0"}, {}, MASK, "0.1,1.0", "/dev/dri"),
        ({"SGE_HGR_gpu": "gpu2 gpu3"}, fitted("nvidia", 4), CUDA, "2,3", "--nv"),
        ({"SGE_HGR_gpu_card": "2 3"}, fitted("nvidia", 2), CUDA, "0,1", "--nv"),
        ({"SGE_HGR_gpu": "3"}, fitted("amd", 4), ROCR, "3", "--rocm"),
        ({"SGE_HGR_gpu": "3", CUDA: "0"}, {}, CUDA, "0", "--nv"),
        ({"PBS_GPUFILE": "list"}, {"list": "node7-gpu1\nnode7-gpu3\n"}, CUDA, "1,3", "--nv"),
        (
            {"_CONDOR_MACHINE_AD": "ad"},
            {"ad": 'AssignedGPUs = "GPU-c4a6,CUDA1"\n'},
            CUDA,
            "GPU-c4a6,1",
            "--nv",
        ),
        ({}, fitted("amd", 1), ROCR, "0", "--rocm"),
        ({}, {}, CUDA, "", "--nv"),
    ],
)
def test_the_granted_gpus_are_found(tmp_path, monkeypatch, environment, files, variable, names, option):
    monkeypatch.chdir(tmp_path)
    lay_out(tmp_path, files)
    gpus = Gpus(environment, str(tmp_path))
    assert gpus.variables(gpus.names(3, in_batch=True))[variable] == names
    assert gpus.container_options[-1] == option


def test_a_pilot_offers_its_grant_and_gives_a_job_one_of_its_amd_gpus(server, start):
    given = {"SLURM_CPUS_ON_NODE": "1", "SLURM_MEM_PER_NODE": "300", ROCR: "2,3", "DIRAC_WMS_NODE": "n7"}
    start(environment=given, in_batch=True, cores=4, memory_mb=900, gpus=4)
    node = until(lambda: server.calls)[0]["node"]
    assert [node["host"], *map(node["total"].get, ("cores", "memory_mb", "gpus"))] == ["n7", 1, 300, 2]
    script = f"echo ${ROCR}/${HIP}/${CUDA}"
    assert server.file(server.run(shell(script, gpus=1))) == b"2/0/0\n"
    assert server.file(server.run(shell(script, environment={ROCR: "0"}))) == b"//\n"
