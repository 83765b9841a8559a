"""Writes the job that repeats an attempt: a JDL for its needs, and what it is to run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from posixpath import dirname, join
from typing import Any

from dirac_wms.core import logical_names
from dirac_wms.core.limits import NAME_CHARACTERS
from dirac_wms.jdl import names
from dirac_wms.jdl.syntax import tree
from dirac_wms.services.jobdb.remake_record import Ingredient, RemakeRecord
from dirac_wms.services.provenance.recipes import Recipe, base_name


def repeated_id(recipe: Recipe) -> tuple[int, int]:
    """The first attempt of all, if this one was a repeat itself."""
    earlier = recipe.stored.remake
    return (earlier.job_id, earlier.attempt) if earlier else recipe.run.id


def remake_record(
    recipe: Recipe, ingredients: Sequence[Ingredient], files: Mapping[str, str], keeps_output: bool
) -> RemakeRecord:
    """It stores only `files` in the catalogue, and an output sandbox only if another job will read it."""
    payload, merge = recipe.payload, recipe.assignment.get("merge")
    # Only a job's own InputData decides where it runs. The rest just has to exist.
    wanted = {i.name: i.role == "data" and i.part is None for i in ingredients if i.in_catalogue}
    payload = replace(
        payload,
        environment=tuple(recipe.assignment["environment"].items()),
        input_data=tuple(name for name, places in wanted.items() if places),
        remote_inputs=tuple(f"LFN:{name}" for name, places in wanted.items() if not places),
        input_query="",
        node_inputs=(),
        output_data=tuple(_local_name(payload.output_data, name) for name in files),
        output_sandbox=payload.output_sandbox if keeps_output else (),
    )
    if merge is not None and not keeps_output:
        merge = {**merge, "collect": False}
    level, merged = recipe.needs.pilot_level, recipe.assignment.get("merged", False)
    return RemakeRecord(*repeated_id(recipe), payload, merge, tuple(ingredients), dict(files), level, merged)


def _local_name(output_data: Iterable[str], name: str) -> str:
    """Where the payload leaves the file of this logical name."""
    base = base_name(name)
    for entry in output_data:
        # The built-in merge packs what it can't merge under the same name, with `.tar` added.
        if any(fnmatchcase(one, base_name(entry)) for one in (base, base.removesuffix(".tar"))):
            return base if logical_names.is_logical(entry) else join(dirname(entry), base)
    return base


def remake_jdl(recipe: Recipe, depends_on: Sequence[int]) -> str:
    needs, (job_id, number) = recipe.needs, repeated_id(recipe)
    groups = (f"{g.nodes}:{g.type}{':' if g.type else ''}ppn={g.processes}" for g in needs.node_groups)
    asked = names.needs_by_name(needs)
    expressions = {name: asked.pop(name) for name in ("Requirements", "Rank")}
    values: dict[str, Any] = {
        "Executable": recipe.payload.executable or "the built-in merge",
        "JobName": f"Remake of job {job_id}"[:NAME_CHARACTERS],
        **{name: list(value) if isinstance(value, tuple) else value for name, value in asked.items()},
        "NumberOfProcessors": 0 if needs.node_groups else needs.cores,
        "NodeGroups": list(groups),
        "Container": recipe.payload.container,
        "DelegatedCredential": recipe.payload.credential,
        "CheckpointFiles": list(recipe.payload.checkpoint_files),
        "CheckpointExitCode": recipe.payload.checkpoint_exit_code,
        "RetryCount": recipe.run.job.max_failures,
        "DependsOn": list(depends_on),
    }
    texts = {name: tree.show(tree.literal(value)) for name, value in values.items() if value}
    texts |= expressions
    # The user's own attributes, which the expressions or a policy read.
    own = {name: text for name, text in needs.attributes if names.may_be_custom(name)}
    texts |= {tree.show_name(name): text for name, text in own.items()}
    texts["CustomAttributes"] = tree.show(tree.literal(list(own))) if own else ""
    lines = [f"{name} = {text.replace('%j', '%%j')};\n" for name, text in texts.items() if text]
    return (
        f"// Runs with the arguments, environment and inputs of attempt {number} of job {job_id}.\n"
        + "".join(lines)
    )
