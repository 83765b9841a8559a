"""What a pilot is told about an attempt."""

import posixpath
from pathlib import PurePosixPath
from typing import NamedTuple

from dirac_wms import jdl
from dirac_wms.core import spec
from dirac_wms.core.spec import JOB_INFO, Payload
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.queues import Queue
from dirac_wms.services.jobdb.submission import Submission
from dirac_wms.services.matching.resources import Resource
from dirac_wms.wire.early_reads import direct_logs
from dirac_wms.wire.messages import Assignment, Input, Step
from dirac_wms.wire.shared import Places


class Lease(NamedTuple):
    job: Job
    number: int
    secret: str
    queue: Queue


def job_inputs(submission: Submission, payload: Payload) -> list[Input]:
    """The archives that one job needs. Its programs are among them if they were shipped."""
    archives = submission.stored.inputs
    if not archives:
        return []
    keys = {name: jdl.input_key(payload.folder, name) for name in payload.local_names}
    return [{"name": name, "sha256": archives[key]} for name, key in keys.items() if key in archives]


def _stays_at_the_site(job: Job, submission: Submission, queue: Queue, resource: Resource | None) -> bool:
    """Whether a merge will read this job's output at the same site, which has storage of its own."""
    is_bound = bool(queue.needs.ce_name) or len(queue.needs.sites) == 1
    is_merged = submission.part(job).merge is not None and not submission.is_final_merge(job)
    cut = submission.description.events.cut if submission.description.is_measured else None
    if cut and job.position < cut.probes:
        return False  # the server measures its output
    return is_bound and is_merged and resource is not None and bool(resource.storage)


def _places(
    job: Job, name: str, submission: Submission, payload: Payload, resource: Resource | None
) -> Places:
    declared = [each["name"] for each in resource.shape.file_systems] if resource else []
    folder = payload.working_directory
    stdin, stdout, stderr = (
        path and posixpath.join(folder or "/", path)
        for path in (payload.stdin_path, payload.stdout_path, payload.stderr_path)
    )
    places: Places = {
        # A server that ignores placement has matched it to whatever there is.
        "file_system": name if name in declared or not declared else declared[0],
        "folder": folder,
        "stdin": stdin,
        "stdout": stdout,
        "stderr": stderr,
        "label": job.name.replace("/", "_")[:50] or PurePosixPath(payload.executable).name[:50],
    }
    if job.learning.has_run:
        places["unasked"] = True
    if job.learning.has_run or job.attempts - 1 > job.interruptions:
        fields = {} if submission.stored.remake else submission.description.fields(job.position)
        own = {key for key, source in fields.items() if any(slot.distinct for slot in source.slots)}
        paths = {"StdOutputPath": stdout, "StdErrorPath": stderr}
        places["rerun"] = [path for key, path in paths.items() if key in own]
    return places


def _program(written: str, inputs: list[Input]) -> tuple[str, bool]:
    """Its name on the worker, and whether it was shipped."""
    shipped = any(item["name"] == written for item in inputs)
    return PurePosixPath(written).name if shipped else written, shipped


def _step(step: spec.Step, inputs: list[Input]) -> Step:
    executable, shipped = _program(step.executable, inputs)
    return {
        "name": step.name,
        "executable": executable,
        "shipped": shipped,
        "arguments": list(step.arguments),
        "shell_arguments": step.shell_arguments,
    }


def job_info(job: Job, submission: Submission, payload: Payload) -> str:
    """The text of its job.info, if it gets one."""
    if job.is_merge or JOB_INFO not in payload.output_sandbox:
        return ""
    given = {"JobID": job.id, "Owner": job.owner, "OwnerGroup": job.owner_group}
    lines = (
        f"/Job/{name} = {', '.join(map(str, value)) if isinstance(value, list) else value}\n"
        for name, value in (submission.description.attributes(job.position) | given).items()
    )
    return "".join(lines).replace("%j", str(job.id))


def assignment(
    lease: Lease, descriptions: Descriptions, resource: Resource | None, isolate: bool = False
) -> Assignment:
    job, needs = lease.job, lease.queue.needs
    submission, payload = descriptions.of(job), descriptions.payload(job)
    environment = dict(payload.environment)
    if job.parent_id and not job.is_merge:
        environment["DIRAC_WMS_INDEX"] = str(submission.index(job))
    if payload.events is not None:
        environment |= {
            "DIRAC_WMS_FIRST_EVENT": str(payload.first_event),
            "DIRAC_WMS_EVENTS": str(payload.events),
        }
    inputs = job_inputs(submission, payload)
    executable, shipped = _program(payload.executable, inputs)
    made: Assignment = {
        "job": job.id,
        "attempt": lease.number,
        "key": lease.secret,
        "executable": executable,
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
            made["places"] = _places(job, needs.file_system, submission, payload, resource)
    if direct := direct_logs(job.learning.early_reads):
        made["direct_logs"] = direct
    if payload.steps:
        made["steps"] = [_step(step, inputs) for step in payload.steps]
    if payload.checkpoint_exit_code:
        made["checkpoint"] = {
            "files": list(payload.checkpoint_files),
            "exit_code": payload.checkpoint_exit_code,
        }
    if payload.unpack:
        made["unpack"] = list(payload.unpack)
    if name := payload.input_list:
        written = payload.input_list_format
        made["input_list"] = {
            "name": name,
            "xml": written == "xml-single" if written else name.endswith(".xml"),
        }
    if info := job_info(job, submission, payload):
        made["job_info"] = info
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
    if job.parent_id and not job.is_merge and submission.part(job).merge is not None:
        made["merged"] = True
    if job.is_merge:
        made["merge"] = descriptions.merge_order(job, payload)
    if submission.stored.remake:
        submission.stored.remake.amend(made)
    return made
