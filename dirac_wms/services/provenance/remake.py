"""Finds the attempts to repeat so that lost files exist again, and submits a job for each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import TypedDict

import msgspec

from dirac_wms.core.errors import Conflict, NotPermitted, TooLarge, Unavailable
from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.limits import PAGE_ROWS
from dirac_wms.services.data import replicas
from dirac_wms.services.data.replicas import DataFile, Replica
from dirac_wms.services.jobdb.ledger import JobDb, Ledger
from dirac_wms.services.jobdb.remake_record import Ingredient
from dirac_wms.services.provenance.availability import Availability
from dirac_wms.services.provenance.history import Run
from dirac_wms.services.provenance.recipes import Recipe, Recipes
from dirac_wms.services.provenance.remake_jdl import remake_jdl, remake_record, repeated_id
from dirac_wms.services.provenance.replay import changed_input
from dirac_wms.services.provenance.trace import AttemptRef, FileRef, attempt_ref, find_file
from dirac_wms.services.receiver.service import JobReceiver

_Id = tuple[int, int]


class RemakeJob(TypedDict):
    JobID: int | None  # none in a dry run
    Repeats: AttemptRef
    Owner: str
    Files: list[FileRef]  # with the checksums that they had


class Remake(TypedDict):
    Jobs: list[RemakeJob]  # each after those that it needs
    Intact: list[str]  # the files that were asked for, but aren't lost


@dataclass(slots=True)
class _Step:
    recipe: Recipe
    files: dict[str, str] = field(default_factory=dict)
    keeps_output: bool = False
    ingredients: list[Ingredient] = field(default_factory=list)
    after: set[_Id] = field(default_factory=set)
    rerun: set[_Id] = field(default_factory=set)  # those of `after` whose output sandbox or logs it reads


class Remaker:
    """For one request. Nothing is submitted unless the whole plan holds."""

    def __init__(
        self, caller: Caller, recipes: Recipes, availability: Availability, allow_changed: bool
    ) -> None:
        self._caller = caller
        self._recipes = recipes
        self._past = recipes.past
        self._availability = availability
        self._allow_changed = allow_changed
        self._steps: dict[_Id, _Step] = {}
        self._unexamined: list[_Step] = []
        self._lost: dict[str, bool] = {}
        self._unsound: list[tuple[DataFile, Replica]] = []
        self._intact: list[str] = []
        self._order: list[_Id] = []

    def plan(self, names: Sequence[str]) -> None:
        found = [find_file(self._caller, self._past, name) for name in names]
        for name, file, maker in found:
            if file and file.owner != self._caller.owner and not self._caller.is_operator:
                raise NotPermitted(f"{name} belongs to another user, {file.owner}")
            if self._is_lost(file, thorough=True):
                self._want(name, maker, "")
            else:
                self._intact.append(name)
        while self._unexamined:
            self._examine(self._unexamined.pop())
        try:
            self._order = list(TopologicalSorter({i: s.after for i, s in self._steps.items()}).static_order())
        except CycleError as error:
            raise Conflict(
                f"job {error.args[1][0][0]} can't be repeated: it needs its own lost output"
            ) from None

    def submit(self, db: JobDb, receiver: JobReceiver) -> dict[_Id, int]:
        def condemn(ledger: Ledger) -> None:
            for file, replica in self._unsound:
                replicas.condemn(ledger, file, replica)

        # So the new jobs wait for their inputs, and may replace their outputs.
        db.change(condemn)
        new: dict[_Id, int] = {}
        for attempt in self._order:
            step = self._steps[attempt]
            job = step.recipe.run.job
            # A command that was interrupted is given again, and must not run everything twice.
            purpose = f"remake {attempt} {sorted(step.files)} {step.keeps_output}"
            new[attempt], request_id = receiver.unfinished(job.owner, purpose)
            if new[attempt]:
                continue
            ingredients = [
                msgspec.structs.replace(item, job_id=new[item.job_id, item.attempt], attempt=0)
                if (item.job_id, item.attempt) in step.rerun
                else item
                for item in step.ingredients
            ]
            # A job can't depend on another user's, but it waits for the files all the same.
            before = sorted(new[i] for i in step.after if self._steps[i].recipe.run.job.owner == job.owner)
            new[attempt] = receiver.submit(
                Caller(Role.USER, job.owner, job.owner_group),
                remake_jdl(step.recipe, before),
                request_id,
                inputs=step.recipe.archives,
                dialect="dirac",
                remake=remake_record(step.recipe, ingredients, step.files, step.keeps_output),
            )["job"]["JobID"]
        return new

    def result(self, new: dict[_Id, int]) -> Remake:
        jobs: list[RemakeJob] = [
            {
                "JobID": new.get(attempt),
                "Repeats": attempt_ref(*repeated_id(step.recipe)),
                "Owner": step.recipe.run.job.owner,
                "Files": [{"Name": name, "SHA256": sha256} for name, sha256 in sorted(step.files.items())],
            }
            for attempt, step in ((attempt, self._steps[attempt]) for attempt in self._order)
        ]
        return {"Jobs": jobs, "Intact": self._intact}

    def _is_lost(self, file: DataFile | None, thorough: bool) -> bool:
        """The catalogue hears of a loss only when somebody reads the file, so the replicas are looked at."""
        if file and file.name not in self._lost:
            self._lost[file.name], doubt = True, None
            for replica in file.usable:
                try:
                    if self._availability.is_sound(file, replica, thorough):
                        self._lost[file.name] = False
                        return False
                    self._unsound.append((file, replica))
                except Unavailable as error:
                    doubt = error
            if doubt:
                raise Conflict(
                    f"can't tell whether {file.name} is lost: {doubt.message}. "
                    "If that storage is gone for good, `data rm` the file and remake it"
                )
        return not file or self._lost[file.name]

    def _want(self, name: str, maker: Run | None, role: str) -> _Id:
        if not maker:
            raise Conflict(f"{name}{role} is lost and can't be made again: no job made it")
        if maker.job.learning.is_void:
            raise Conflict(f"{name}{role} can't be made again: the input of job {maker.job.id} was withdrawn")
        if self._past.is_redone(name, maker.job):
            raise Conflict(
                f"{name}{role} can't be made again: a later job has redone its work, which would count twice"
            )
        self._step(maker, f"{name}{role}").files[name] = maker.made[name]
        return maker.id

    def _step(self, run: Run, what: str) -> _Step:
        if run.job.owner != self._caller.owner and not self._caller.is_operator:
            raise NotPermitted(f"{what} is lost, and only {run.job.owner} or an operator can make it again")
        if run.id not in self._steps:
            if len(self._steps) == PAGE_ROWS:
                raise TooLarge(f"that takes more than {PAGE_ROWS:,} jobs: remake some of the inputs first")
            recipe = self._recipes.of(run)
            for entry in recipe.assignment["inputs"]:
                if not self._availability.sandboxes.has(entry["sha256"]):
                    raise Conflict(
                        f"{what} can't be made again: "
                        f"the input {entry['name']} of job {run.job.id} is no longer in the sandbox store"
                    )
            self._steps[run.id] = _Step(recipe)
            self._unexamined.append(self._steps[run.id])
        return self._steps[run.id]

    def _examine(self, step: _Step) -> None:
        recipe, job = step.recipe, step.recipe.run.job
        files = self._past.catalogue(item.name for item in recipe.ingredients if item.in_catalogue)
        with_data = {item.part for item in recipe.ingredients if item.role == "data"}
        lost = []
        for item in recipe.ingredients:
            source = self._past.run(item.job_id, item.attempt) if item.job_id else None
            if item.in_catalogue:
                file = files.get(item.name)
                if file and not file.readable_by(job.owner, job.owner_group):
                    raise Conflict(f"the input {item.name} of job {job.id} now belongs to another group")
                if file and item.sha256 not in ("", file.sha256) and not self._allow_changed:
                    raise changed_input(item, file, job.id)
                if self._is_lost(file, thorough=False):
                    lost.append((item.name, file.sha256 if file else item.sha256))
            elif source and not self._availability.has_output(source, item.kind):
                # The built-in merge only passes logs on, so they aren't worth a subjob's run.
                if item.kind != "output" and not recipe.payload.executable and item.part in with_data:
                    continue
                self._step(source, f"the output of job {source.job.id}").keeps_output = True
                step.rerun.add(source.id)
            step.ingredients.append(item)
        makers = self._past.makers(lost)
        role = f", an input of job {job.id},"
        step.after = step.rerun | {self._want(pair[0], makers.get(pair), role) for pair in lost}
