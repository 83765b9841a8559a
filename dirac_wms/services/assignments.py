"""What a pilot is told about an attempt."""

from pathlib import PurePosixPath
from typing import NamedTuple

from dirac_wms import jdl
from dirac_wms.core.spec import Payload
from dirac_wms.services.descriptions import Submission
from dirac_wms.services.jobs import Job
from dirac_wms.services.queues import Queue
from dirac_wms.wire.messages import Assignment, Input


class Lease(NamedTuple):
    job: Job
    number: int
    secret: str
    queue: Queue


def job_inputs(submission: Submission, payload: Payload) -> list[Input]:
    """The archives that one job needs. Its Executable is among them if it was shipped."""
    archives = submission.stored.inputs
    if not archives:
        return []
    keys = {
        name: jdl.input_key(payload.folder, name) for name in (*payload.input_sandbox, payload.executable)
    }
    return [{"name": name, "sha256": archives[key]} for name, key in keys.items() if key in archives]


def assignment(lease: Lease, submission: Submission) -> Assignment:
    job, needs = lease.job, lease.queue.needs
    payload = submission.description.payload(job.position, job.id)
    environment = dict(payload.environment)
    if job.parent_id:
        environment["DIRAC_WMS_INDEX"] = str(job.position)
    inputs = job_inputs(submission, payload)
    shipped = any(item["name"] == payload.executable for item in inputs)
    return {
        "job": job.id,
        "attempt": lease.number,
        "key": lease.secret,
        "executable": PurePosixPath(payload.executable).name if shipped else payload.executable,
        "shipped": shipped,
        "arguments": list(payload.arguments),
        "shell_arguments": payload.shell_arguments,
        "environment": environment,
        "stdin": payload.stdin,
        "stdout": payload.stdout,
        "stderr": payload.stderr,
        "inputs": inputs,
        "outputs": list(payload.output_sandbox),
        "cores": needs.cores,
        "memory_mb": needs.memory_mb,
        "disk_mb": needs.disk_mb,
        "gpus": needs.gpus,
        "wall_seconds": needs.wall_seconds,
        "cpu_limit_seconds": payload.cpu_limit_seconds,
    }
