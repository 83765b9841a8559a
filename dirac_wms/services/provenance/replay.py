"""What a user's machine needs to run an attempt again."""

from typing import Any, TypedDict
from urllib.parse import quote, urlencode

from dirac_wms.core.errors import BadInput, Conflict, NotFound, NotPermitted
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import MB
from dirac_wms.services.data.replicas import DataFile
from dirac_wms.services.jobdb.remake_record import Ingredient
from dirac_wms.services.provenance.availability import Availability
from dirac_wms.services.provenance.history import JobHistory, Run
from dirac_wms.services.provenance.recipes import Recipe, Recipes
from dirac_wms.services.provenance.staging import staged
from dirac_wms.services.provenance.trace import FileRef, may_read
from dirac_wms.services.sandboxes.outputs import EMPTY_SHA256
from dirac_wms.wire.messages import Assignment
from dirac_wms.wire.staging import StagedInput

PART_BYTES = 8 * MB


class Replay(TypedDict):
    Owner: str
    Site: str
    Assignment: Assignment
    # An address is a route to a catalogue file, or else `ID/SHA256` for `getJobBytes`.
    Inputs: list[StagedInput]
    Changed: list[str]  # inputs that no longer have the recorded checksum
    # What the attempt gave.
    ExitCode: int | None
    StdoutSHA256: str | None
    Made: list[FileRef]


def _own_runs(caller: Caller, past: JobHistory, job_id: int) -> list[Run]:
    if not (job := past.job(job_id)):
        raise NotFound(f"there is no job {job_id}")
    caller.require_owner(job.owner, job_id)
    if job.is_parent:
        raise BadInput(f"job {job_id} is a parent, which never runs: name one of its subjobs")
    if not (runs := past.runs(job_id)):
        raise Conflict(f"job {job_id} has had no attempt yet")
    return runs


def changed_input(item: Ingredient, file: DataFile, job_id: int) -> Conflict:
    return Conflict(
        f"the input {item.name} has changed since job {job_id} read it: its checksum was {item.sha256} "
        f"and is {file.sha256}. With --allow-changed it is taken as it is now"
    )


def plan_replay(
    caller: Caller,
    recipes: Recipes,
    availability: Availability,
    job_id: int,
    number: int,
    allow_changed: bool,
) -> Replay:
    past = recipes.past
    runs = _own_runs(caller, past, job_id)
    started = [run for run in runs if run.row.started_at is not None]
    run = past.run(job_id, number) if number else (started or runs)[-1]
    if not run:
        raise NotFound(f"job {job_id} has no attempt {number}: its last is {runs[-1].job.last_attempt}")
    recipe = recipes.of(run)
    files = past.catalogue(item.name for item in recipe.ingredients if item.in_catalogue)
    changed = _check_inputs(caller, recipe, files, past, availability, allow_changed)

    def of_file(file: DataFile) -> dict[str, Any]:
        queries = {
            r.element: urlencode({"name": file.name, "element": r.element}, quote_via=quote)
            for r in file.usable
        }
        return {"places": [_place(name, f"/api/v1/data?{query}") for name, query in queries.items()]}

    def of_output(source: Run, row: Any) -> dict[str, Any]:
        return {"places": [_place("", f"{source.job.id}/{row.sha256}")]}

    stdout = run.files["stdout"].sha256 if "stdout" in run.files else EMPTY_SHA256
    return {
        "Owner": run.job.owner,
        "Site": run.row.site,
        "Assignment": recipe.assignment,
        "Inputs": [staged(i, files.get(i.name), past, of_file, of_output) for i in recipe.ingredients],
        "Changed": changed,
        "ExitCode": run.row.exit_code,
        "StdoutSHA256": None if run.row.exit_code is None else stdout,
        "Made": [{"Name": name, "SHA256": sha256} for name, sha256 in run.made.items()],
    }


def _place(element: str, address: str) -> dict[str, str]:
    return {"element": element, "way": "server", "address": address}


def _check_inputs(
    caller: Caller,
    recipe: Recipe,
    files: dict[str, DataFile],
    past: JobHistory,
    availability: Availability,
    allow_changed: bool,
) -> list[str]:
    job_id, changed = recipe.run.job.id, []
    for entry in recipe.assignment["inputs"]:
        if not availability.sandboxes.has(entry["sha256"]):
            raise Conflict(f"the input {entry['name']} of job {job_id} is no longer in the sandbox store")
    for item in recipe.ingredients:
        file = files.get(item.name)
        if item.job_id:
            source = past.run(item.job_id, item.attempt)
            if not (source and availability.has_output(source, item.kind)):
                raise Conflict(f"job {job_id} read the output of job {item.job_id}, which is no longer kept")
        elif item.in_catalogue:
            if not may_read(caller, file, None):
                raise NotPermitted(f"the input {item.name} belongs to another group")
            if not (file and file.usable):
                raise Conflict(f"the input {item.name} is gone: if a job made it, `remake` brings it back")
            if item.sha256 not in ("", file.sha256):
                if not allow_changed:
                    raise changed_input(item, file, job_id)
                changed.append(item.name)
    return changed


def job_bytes(
    caller: Caller, recipes: Recipes, availability: Availability, job_id: int, sha256: str, offset: int
) -> bytes:
    """Part of one of the job's own input archives, logs or output archives. Past the end it is empty."""
    runs = _own_runs(caller, recipes.past, job_id)
    outputs = [(run, kind) for run in runs for kind, row in run.files.items() if row.sha256 == sha256]
    if outputs:
        file = availability.open_output(recipes.past, *outputs[-1])
    elif any(sha256 in recipes.stored(run).inputs.values() for run in runs):
        file = availability.sandboxes.open(sha256)
    else:
        raise NotFound(f"job {job_id} has no file with the checksum {sha256[:64]}")
    with file:
        if file.seekable():
            file.seek(offset)
        else:
            while offset and (skipped := file.read(min(offset, MB))):
                offset -= len(skipped)
        part = bytearray()
        while len(part) < PART_BYTES and (chunk := file.read(PART_BYTES - len(part))):
            part += chunk
    return bytes(part)
