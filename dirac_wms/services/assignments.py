"""What a pilot is told about an attempt."""

import posixpath
from pathlib import PurePosixPath
from typing import NamedTuple

from dirac_wms import jdl
from dirac_wms.core.spec import Payload
from dirac_wms.services.descriptions import Descriptions, Submission
from dirac_wms.services.jobs import Job
from dirac_wms.services.queues import Queue
from dirac_wms.services.resources import Resource
from dirac_wms.wire.messages import Assignment, Input
from dirac_wms.wire.shared import Places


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


def _stays_at_the_site(job: Job, submission: Submission, queue: Queue, resource: Resource | None) -> bool:
    """Whether a merge will read this job's output at the same site, which has storage of its own."""
    is_bound = bool(queue.needs.ce_name) or len(queue.needs.sites) == 1
    is_merged = submission.description.merge is not None and not submission.is_final_merge(job)
    return is_bound and is_merged and resource is not None and bool(resource.storage)


def _places(job: Job, name: str, payload: Payload, resource: Resource | None) -> Places:
    declared = [each["name"] for each in resource.shape.file_systems] if resource else []
    folder = payload.working_directory
    stdin, stdout, stderr = (
        path and posixpath.join(folder or "/", path)
        for path in (payload.stdin_path, payload.stdout_path, payload.stderr_path)
    )
    return {
        # A server that ignores placement has matched it to whatever there is.
        "file_system": name if name in declared or not declared else declared[0],
        "folder": folder,
        "stdin": stdin,
        "stdout": stdout,
        "stderr": stderr,
        "label": job.name.replace("/", "_")[:50] or PurePosixPath(payload.executable).name[:50],
    }


def assignment(
    lease: Lease, descriptions: Descriptions, resource: Resource | None, isolate: bool = False
) -> Assignment:
    job, needs = lease.job, lease.queue.needs
    submission, payload = descriptions.get(job.root_id), descriptions.payload(job)
    environment = dict(payload.environment)
    if job.parent_id and not job.is_merge:
        environment["DIRAC_WMS_INDEX"] = str(job.position)
    if payload.events is not None:
        environment |= {
            "DIRAC_WMS_FIRST_EVENT": str(payload.first_event),
            "DIRAC_WMS_EVENTS": str(payload.events),
        }
    inputs = job_inputs(submission, payload)
    shipped = any(item["name"] == payload.executable for item in inputs)
    made: Assignment = {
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
        "cpu_limit_seconds": max(needs.cpu_limit_seconds, payload.cpu_limit_seconds),
        "owner": job.owner,
        "group": job.owner_group,
    }
    if isolate:
        made["isolate"] = True
    if needs.pilot_level:
        made["elapsed_limit_seconds"] = payload.elapsed_limit_seconds
        made["elapsed_warning_seconds"] = payload.elapsed_warning_seconds
        if needs.file_system:
            made["places"] = _places(job, needs.file_system, payload, resource)
    if payload.container:
        made["container"] = payload.container
    if payload.credential:
        made["credential"] = True
    if job.is_merge or payload.input_data or payload.remote_inputs or payload.node_inputs:
        made["stage_in"] = True
    else:
        environment["DIRAC_WMS_INPUT_LIST"] = "/dev/null"  # an empty list
    if payload.output_data:
        made["output_data"] = list(payload.output_data)
    if _stays_at_the_site(job, submission, lease.queue, resource):
        made["keep_output"] = True
    if resource and resource.shape.mode == "direct":
        made["expected_seconds"] = needs.expected_seconds
        made["node_groups"] = [
            {"type": g.type, "nodes": g.nodes, "processes": g.processes} for g in needs.node_groups
        ]
    if job.is_merge:
        collect = not submission.description.names_merge_outputs
        made["merge"] = {"recipe": "" if payload.executable else descriptions.recipe(job), "collect": collect}
    if submission.stored.stand_in:
        submission.stored.stand_in.amend(made)
    return made
