"""The keyword arguments of a job. Each is a JDL attribute's name in snake case."""

import datetime
import difflib
import numbers
import os
from collections.abc import Iterable, Mapping
from collections.abc import Set as AbstractSet
from typing import Any, SupportsIndex, TypedDict

from dirac_wms.core.errors import BadInput
from dirac_wms.jdl import names

_Path = str | os.PathLike[str]
_Paths = _Path | Iterable[_Path]
_Names = str | Iterable[str]
_Words = str | Iterable[_Path | float]
_Size = float | str
_Time = float | str | datetime.timedelta


class Resources(TypedDict, total=False):
    """What can be modified after submission too."""

    number_of_processors: int | str | None
    memory: _Size | None
    disk: _Size | None
    gpus: int | str | None
    wall_time: _Time | None
    cpu_time: _Time | None
    priority: int | str | None
    site: _Names | None
    banned_sites: _Names | None
    ce_name: str | None
    tags: _Names | None
    platform: str | None
    node_groups: _Names | None
    requirements: str | None
    rank: str | None


class Keywords(Resources, total=False):
    executable: _Path
    arguments: _Words | None
    environment: Mapping[str, _Path | float] | None
    container: _Path | None
    std_input: _Path | None
    std_output: _Path | None
    std_error: _Path | None
    input_sandbox: _Paths | None
    output_sandbox: _Paths | None
    checkpoint_files: _Paths | None
    checkpoint_exit_code: int | None
    input_data: _Names | None
    input_data_query: str | None
    allow_partial_input: bool | None
    output_data: _Paths | None
    output_path: str | None
    output_metadata: Mapping[str, bool | int | float | str] | None
    inherit_metadata: bool | _Names | None
    replace_output: bool | None
    output_se: _Names | None
    job_name: str | None
    job_group: str | None
    job_type: str | None
    retry_count: int | None
    depends_on: SupportsIndex | Iterable[SupportsIndex] | None
    parameters: Iterable[object] | None
    max_running: int | None
    speculate: bool | None
    files_per_job: int | None
    bytes_per_job: _Size | None
    open_ended: bool | None
    group_wait_time: _Time | None
    nb_events: int | None
    first_event: int | None
    events_per_job: int | None
    cpu_per_event: _Time | None
    merge: bool | None
    merge_executable: _Path | None
    merge_arguments: _Words | None
    merge_output_sandbox: _Paths | None
    merge_output_data: _Paths | None
    min_success_fraction: float | None
    attributes: Mapping[str, object] | None


_TOKENS = ("DIRAC_WMS_TOKEN", "BEARER_TOKEN")
# What other systems call them, where the spelling is no guide.
_HINTS = {
    "after": "depends_on",
    "command": "executable",
    "cores": "number_of_processors",
    "cpus": "number_of_processors",
    "env": "environment",
    "inputs": "input_sandbox",
    "name": "job_name",
    "outputs": "output_sandbox",
    "timeout": "wall_time",
}


def settled(keywords: Mapping[str, object], known: Iterable[str]) -> dict[str, object]:
    """A copy that later changes to the caller's lists can't reach, and whose iterators have been run."""
    known = list(known)
    for keyword in keywords:
        if keyword not in known:
            raise BadInput(_unknown(keyword, known))
    try:
        copied = {keyword: _copy(value) for keyword, value in keywords.items()}
    except RecursionError:
        raise BadInput("a list or a mapping holds itself") from None
    # Whoever passes on all of `os.environ` doesn't mean to hand their login to every site.
    if isinstance(variables := copied.get("environment"), dict) and variables.keys() >= os.environ.keys():
        for name in _TOKENS:
            if variables.get(name) == os.environ.get(name):
                variables.pop(name, None)
    return copied


def _unknown(keyword: str, known: list[str]) -> str:
    if keyword in Keywords.__annotations__:
        return f"{keyword} can't be changed; only these can: {', '.join(known)}"
    attribute = names.lookup(keyword.replace("_", ""))
    same = [name for name in known if attribute and attribute.name == _jdl_name(name)]
    if attribute and not same and "attributes" in known:
        return f"unknown keyword {keyword!r}; give it as attributes={{{attribute.name!r}: ...}}"
    hinted = [name for name in known if name == _HINTS.get(keyword)]
    nearest = same or hinted or difflib.get_close_matches(keyword, known, n=1, cutoff=0)
    return f"unknown keyword {keyword[:100]!r}; the nearest is {nearest[0]!r}"


def _copy(value: Any) -> object:
    # NumPy's booleans and its arrays of no dimension are neither numbers nor lists.
    if getattr(value, "shape", None) == () and not isinstance(value, numbers.Real):
        return value.item()
    if isinstance(value, str | bytes | bytearray | range) or not isinstance(value, Iterable):
        return value
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    # Iterating over a data frame would give just the names of its columns.
    if hasattr(value, "columns") and hasattr(value, "__getitem__"):
        return {name: _copy(value[name]) for name in value.columns}
    return list(map(_copy, sorted(value, key=str) if isinstance(value, AbstractSet) else value))


def _jdl_name(keyword: str) -> str:
    return names.key(keyword.replace("_", ""))


def jdl_attributes(keywords: Mapping[str, object]) -> dict[str, object]:
    """Settled keywords as the writer takes them."""
    found: dict[str, object] = {}
    for keyword, value in keywords.items():
        if keyword == "parameters" and value is not None:
            found |= _parameters(value)
        elif keyword == "depends_on" and value is not None:
            jobs = value if isinstance(value, list | range) else [value]
            found["DependsOn"] = [int(job) if isinstance(job, SupportsIndex) else job for job in jobs]
        elif keyword != "attributes":
            found[_jdl_name(keyword)] = value
    others = keywords.get("attributes") or {}
    if not isinstance(others, dict) or not all(isinstance(name, str) for name in others):
        raise BadInput("attributes must map JDL names to values")
    taken = {names.key(name) for name, value in found.items() if value is not None}
    for name in others:
        if names.key(name) in taken:
            raise BadInput(f"{name} is given both as a keyword and in attributes")
    return found | others


def _parameters(value: object) -> dict[str, object]:
    if isinstance(value, list) and value and isinstance(first := value[0], dict):
        if not all(isinstance(row, dict) and row.keys() == first.keys() for row in value):
            raise BadInput(f"parameters: every row must have the names {', '.join(map(str, first))}")
        value = {name: [row[name] for row in value] for name in first}
    columns = {f".{name}": items for name, items in value.items()} if isinstance(value, dict) else {"": value}
    if len({suffix.lower() for suffix in columns}) < len(columns):
        raise BadInput("parameters: two names differ only in letter case, which JDL doesn't tell apart")
    found: dict[str, object] = {}
    for suffix, items in (columns or {"": []}).items():
        if not isinstance(items, list | range):
            raise BadInput(
                f"parameters{suffix} must be a list or a range, such as range(10), not {items!r:.60}"
            )
        if not items:
            raise BadInput(f"parameters{suffix} is empty, so there would be no job")
        found[f"Parameters{suffix}"] = items
        if isinstance(items, range):
            found[f"Parameters{suffix}"] = (items[-1] - items.start) // items.step + 1
            found |= {f"ParameterStart{suffix}": items.start, f"ParameterStep{suffix}": items.step}
    return found
