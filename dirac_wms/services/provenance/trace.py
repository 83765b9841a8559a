"""Follows a file back through the attempts that made it and their inputs."""

from typing import Literal, NotRequired, TypedDict

from dirac_wms.core import logical_names
from dirac_wms.core.errors import NotFound, NotPermitted
from dirac_wms.core.identity import Caller
from dirac_wms.core.pacing import give_way, paced
from dirac_wms.services.data.replicas import DataFile
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.matching.resources import resource
from dirac_wms.services.provenance.history import JobHistory, Run
from dirac_wms.services.provenance.recipes import Recipe, Recipes
from dirac_wms.wire.checksums import shown

MOST_ATTEMPTS = 20_000


class AttemptRef(TypedDict):
    JobID: int
    Attempt: int


class FileRef(TypedDict):
    Name: str
    SHA256: str
    Adler32: NotRequired[str]  # of a file that was registered unread, and so has no SHA256


class TracedFile(FileRef):
    State: Literal["stored", "lost", "replaced", "removed"]
    Size: int | None
    MadeBy: AttemptRef | None


class Details(TypedDict):
    JobName: str
    Site: str
    CE: str
    WorkerNode: str
    BatchID: str
    Started: str
    Ended: str | None
    ExitCode: int | None
    Executable: str
    Arguments: list[str]
    ShellArguments: str
    Environment: dict[str, str]
    Container: str
    Sandbox: list[FileRef]
    URLs: list[str]


class TracedAttempt(AttemptRef):
    Owner: str
    Group: str
    ParentID: int | None
    IsMerge: bool
    Version: int  # of the program that it ran
    Repeats: AttemptRef | None
    InputFiles: list[FileRef]
    InputJobs: list[AttemptRef]
    Details: NotRequired[Details]  # for its owner and operators


class Submitted(TypedDict):
    JobID: int
    JDL: str
    Version: NotRequired[int]  # unless it is the first


class Trace(TypedDict):
    Files: list[TracedFile]  # the one that was asked for comes first
    Attempts: list[TracedAttempt]
    JDLs: list[Submitted]
    Complete: bool


def may_read(caller: Caller, file: DataFile | None, maker: Run | None) -> bool:
    """A file that has left the catalogue goes by the job that made it."""
    whose = file or (maker.job if maker else None)
    return not whose or caller.is_operator or caller.owner == whose.owner or caller.group == whose.owner_group


def find_file(caller: Caller, past: JobHistory, name: str) -> tuple[str, DataFile | None, Run | None]:
    """The clean name, with at least one of its entry and the attempt that made it."""
    name = logical_names.clean(name)
    file = past.catalogue([name]).get(name)
    maker = past.makers([(name, "")]).get((name, ""))
    if (file or maker) and may_read(caller, file, maker):
        return name, file, maker
    past.require_not_foreign(caller, name)
    if file or maker:
        raise NotPermitted(f"{name} belongs to another group")
    raise NotFound(f"the catalogue has no file {name}, and no job has made one")


class Tracer:
    def __init__(self, caller: Caller, recipes: Recipes) -> None:
        self._caller = caller
        self._recipes = recipes
        self._past = recipes.past
        self._files: dict[tuple[str, str], TracedFile] = {}
        self._attempts: dict[tuple[int, int], TracedAttempt] = {}
        self._jdls: dict[tuple[int, int], Submitted] = {}

    def trace(self, name: str, depth: int) -> Trace:
        """`depth` is the most jobs on any path back, or 0 for no limit."""
        name, file, maker = find_file(self._caller, self._past, name)
        sha256 = file.sha256 if file else maker.made[name] if maker else ""
        self._files[name, sha256] = _traced(name, sha256, file, maker)
        level, steps = [maker] if maker else [], 0
        while level and (steps < depth or not depth) and len(self._attempts) + len(level) <= MOST_ATTEMPTS:
            level, steps = self._visit([self._recipe(run) for run in level]), steps + 1
        return {
            "Files": list(self._files.values()),
            "Attempts": list(self._attempts.values()),
            "JDLs": list(self._jdls.values()),
            "Complete": not level,
        }

    def _recipe(self, run: Run) -> Recipe:
        give_way()
        return self._recipes.of(run)

    def _visit(self, recipes: list[Recipe]) -> list[Run]:
        """Returns the attempts behind these that are new."""
        pairs = {(i.name, i.sha256) for recipe in recipes for i in recipe.ingredients if i.in_catalogue}
        present, makers = self._past.catalogue(name for name, _ in pairs), self._past.makers(pairs)
        behind: list[Run | None] = []
        for recipe in paced(recipes):
            read, sources = {}, {}
            for item in paced(recipe.ingredients):
                pair = (item.name, item.sha256)
                if item.job_id:
                    sources[item.job_id, item.attempt] = self._past.run(item.job_id, item.attempt)
                elif item.in_catalogue and may_read(self._caller, present.get(item.name), makers.get(pair)):
                    read[pair] = makers.get(pair)
                    self._files.setdefault(pair, _traced(*pair, present.get(item.name), read[pair]))
            self._attempts[recipe.run.id] = self._attempt(recipe, list(read), list(sources))
            behind += (*read.values(), *sources.values())
        return list({run.id: run for run in behind if run and run.id not in self._attempts}.values())

    def _attempt(
        self, recipe: Recipe, read: list[tuple[str, str]], sources: list[tuple[int, int]]
    ) -> TracedAttempt:
        job, remake = recipe.run.job, recipe.stored.remake
        repeated = self._past.run(remake.job_id, remake.attempt) if remake else None
        traced: TracedAttempt = {
            "JobID": job.id,
            "Attempt": recipe.run.row.number,
            "Owner": job.owner,
            "Group": job.owner_group,
            "ParentID": job.parent_id or None,
            "IsMerge": "merge" in recipe.assignment,
            "Version": (repeated.job if repeated else job).version,
            "Repeats": attempt_ref(remake.job_id, remake.attempt) if remake else None,
            "InputFiles": [{"Name": name, **shown(sha256)} for name, sha256 in read],
            "InputJobs": [attempt_ref(*source) for source in sources],
        }
        if self._caller.is_operator or self._caller.owner == job.owner:
            traced["Details"] = _details(recipe)
            jdl = self._jdls[job.root_id, job.version] = Submitted(JobID=job.root_id, JDL=recipe.stored.text)
            if job.version > 1:
                jdl["Version"] = job.version
        return traced


def attempt_ref(job_id: int, number: int) -> AttemptRef:
    return {"JobID": job_id, "Attempt": number}


def _traced(name: str, sha256: str, file: DataFile | None, maker: Run | None) -> TracedFile:
    same = file if file and sha256 in ("", file.sha256) else None
    return {
        "Name": name,
        **shown(sha256),
        "State": ("stored" if same.usable else "lost") if same else "replaced" if file else "removed",
        "Size": same.size if same else None,
        "MadeBy": attempt_ref(*maker.id) if maker else None,
    }


def _details(recipe: Recipe) -> Details:
    row, told = recipe.run.row, recipe.assignment
    return {
        "JobName": recipe.run.job.name,
        "Site": row.site,
        "CE": row.ce,
        "WorkerNode": resource(row.site, row.shape, row.node).host,
        "BatchID": row.batch_id,
        "Started": iso_time(row.started_at or row.matched_at),
        "Ended": iso_time(row.closed_at) if row.closed_at else None,
        "ExitCode": row.exit_code,
        "Executable": told["executable"],
        "Arguments": told["arguments"],
        "ShellArguments": told["shell_arguments"],
        "Environment": dict(recipe.payload.environment),
        "Container": recipe.payload.container,
        "Sandbox": [{"Name": item["name"], "SHA256": item["sha256"]} for item in told["inputs"]],
        "URLs": [item.name for item in recipe.ingredients if item.name and not item.in_catalogue],
    }
