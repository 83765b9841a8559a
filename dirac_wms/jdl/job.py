"""Turns compiled attributes into what the services use, doing per subjob only what varies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dirac_wms.core.spec import STEPS, Label, Needs, NodeOutput, Payload, Retries, Step
from dirac_wms.jdl import names, values
from dirac_wms.jdl.classads.expressions import Closure
from dirac_wms.jdl.fields import Field
from dirac_wms.jdl.names import NEEDS
from dirac_wms.jdl.pilot_levels import LEVEL_1, LEVEL_2
from dirac_wms.jdl.placeholders import FIRST, Context, Slot
from dirac_wms.jdl.subjobs.expansion import Events

Fields = Mapping[str, Field]
_OTHER_NEEDS = (
    "NodeGroups",
    "Container",
    "DelegatedCredential",
    "CPUTimeLimit",
    "MinRAM",
    "CheckpointExitCode",
)
_WORKED_OUT = ("NumberOfProcessors", "Memory", "GPUs", "CPUTime", "Tags", "Requirements", "Rank")
_AS_GIVEN = [(name, field) for name, field in NEEDS.items() if name not in _WORKED_OUT]
_CORES = ("NumberOfProcessors", "MinNumberOfProcessors", "SMPGranularity")
_OF_STEPS = (*STEPS, "PrologueArguments", "EpilogueArguments")
_MOST_CACHED = 1024
_NO_TAGS = values.Tags()
_RETRIES = Retries()
# The payload's fields that each attribute gives, when it isn't empty.
PAYLOAD: dict[str, Callable[[Any], dict[str, Any]]] = {
    "Executable": lambda value: {"executable": value},
    "Arguments": lambda value: {"arguments": value[0], "shell_arguments": value[1]},
    "Prologue": lambda value: {"Prologue": value},
    "PrologueArguments": lambda value: {"PrologueArguments": value},
    "Epilogue": lambda value: {"Epilogue": value},
    "EpilogueArguments": lambda value: {"EpilogueArguments": value},
    "ValidationCommand": lambda value: {"ValidationCommand": value},
    "Environment": lambda value: {"environment": value},
    "StdInput": lambda value: {"stdin": value},
    "StdOutput": lambda value: {"stdout": value},
    "StdError": lambda value: {"stderr": value},
    "InputSandbox": lambda value: {"input_sandbox": value.local, "remote_inputs": value.remote},
    "UnpackInputSandbox": lambda value: {"unpack": value},
    "InputDataList": lambda value: {"input_list": value},
    "InputDataListFormat": lambda value: {"input_list_format": value.lower()},
    "InputFile": lambda value: {"input_files": value},
    "OutputSandbox": lambda value: {"output_sandbox": value},
    "CheckpointFiles": lambda value: {"checkpoint_files": value},
    "CheckpointExitCode": lambda value: {"checkpoint_exit_code": value},
    "InputData": lambda value: {"input_data": value},
    "InputDataQuery": lambda value: {"input_query": value},
    "OutputMetadata": lambda value: {"output_metadata": value},
    "InheritMetadata": lambda value: {
        "inherits_metadata": True,
        "required_metadata": () if value is True else value,
    },
    "OutputData": lambda value: {"output_data": value},
    "OutputSE": lambda value: {"output_se": value},
    "OutputPath": lambda value: {"output_path": value},
    "Container": lambda value: {"container": value},
    "DelegatedCredential": lambda value: {"credential": value},
    "CPUTimeLimit": lambda value: {"cpu_limit_seconds": value},
    "ElapsedTimeLimit": lambda value: {"elapsed_limit_seconds": value},
    "ElapsedTimeWarning": lambda value: {"elapsed_warning_seconds": value},
    "WorkingDirectory": lambda value: {"working_directory": value},
    "StdInputPath": lambda value: {"stdin_path": value},
    "StdOutputPath": lambda value: {"stdout_path": value},
    "StdErrorPath": lambda value: {"stderr_path": value},
}


def value_of(fields: Fields, key: str, context: Context = FIRST) -> Any:
    found = fields.get(key)
    return found.get(context) if found else None


def make_payload(parts: dict[str, Any]) -> Payload:
    """Joins what comes from several attributes. AliEn's InputFile is a sandbox of catalogue files."""
    if not parts.keys().isdisjoint(_OF_STEPS):
        found = [(name, parts.pop(name, ""), parts.pop(f"{name}Arguments", ())) for name in STEPS]
        parts["steps"] = tuple(Step(name, program, *line) for name, program, line in found if program)
    if "unpack" in parts:
        entries = (*parts.get("input_sandbox", ()), *parts.get("remote_inputs", ()))
        parts["unpack"] = tuple([entry.rpartition("/")[2] for entry in entries])
    if files := parts.pop("input_files", None):
        parts["remote_inputs"] = (*parts.get("remote_inputs", ()), *(f"LFN:{name}" for name in files))
    if not parts.get("input_data"):
        parts.pop("input_query", None)  # a node may inherit it, and read nothing
    return Payload(**parts)


def _needs_level_2(fields: Fields) -> bool:
    needing = (key for key in LEVEL_2 if (source := fields.get(key)) and source.needs_level_2)
    return any(key != "InputSandbox" or value_of(fields, "UnpackInputSandbox") for key in needing)


@dataclass(frozen=True, slots=True)
class Position:
    """What a job has from the description around it."""

    events: Events | None = None
    node_name: str = ""
    folder: str = ""
    node_inputs: tuple[NodeOutput, ...] = ()
    # The folders of the sandbox entries that a node takes by reference from the root or another node.
    borrowed: Mapping[str, str] = field(default_factory=dict)


class NeedsMaker:
    """One job's Needs, for any of its subjobs."""

    def __init__(
        self, fields: Fields, closure: Closure, alien: bool, expected_seconds: int, also: tuple[str, ...] = ()
    ) -> None:
        self._also = also
        self._fields = fields
        self._closure = closure
        self._alien = alien
        self._expected_seconds = expected_seconds
        self._level = 2 if _needs_level_2(fields) else 0
        own = (
            slot
            for key in (*NEEDS, *_CORES, *LEVEL_1, *_OTHER_NEEDS)
            if key in fields
            for slot in fields[key].slots
        )
        self._slots = tuple(closure.slots.union(slot for slot in own if slot.varies))
        self._by_values: dict[tuple[object, ...], Needs] = {}
        self._by_changes: dict[tuple[tuple[Field, ...], tuple[str, ...]], NeedsMaker] = {}
        self._constant = None if self._slots else self._make(FIRST, closure)

    def get(self, index: int) -> Needs:
        if self._constant:
            return self._constant
        context = (index, "%j", ())
        key = tuple([slot.get(context) for slot in self._slots])
        if needs := self._by_values.get(key):
            return needs
        closure = (
            Closure(self._fields, context, self._alien, self._also) if self._closure.slots else self._closure
        )
        needs = self._make(context, closure)
        # `my["%s"]` can lead to placeholders that the key doesn't cover.
        if len(self._by_values) < _MOST_CACHED and closure.slots.issubset(self._slots):
            self._by_values[key] = needs
        return needs

    def changed(self, changes: tuple[Field, ...], also: tuple[str, ...] = ()) -> "NeedsMaker":
        """`also` names the attributes that policies read."""
        also = tuple(name for name in also if name in self._fields or names.key(name) in self._fields)
        if not (changes or also):
            return self
        if maker := self._by_changes.get((changes, also)):
            return maker
        fields = {**self._fields, **{change.name: change for change in changes}}
        overruled = any(change.name == "CPUTime" for change in changes)
        closure = Closure(fields, FIRST, self._alien, also)
        maker = NeedsMaker(fields, closure, self._alien, 0 if overruled else self._expected_seconds, also)
        if len(self._by_changes) >= _MOST_CACHED:
            self._by_changes = {}
        self._by_changes[changes, also] = maker
        return maker

    def _make(self, context: Context, closure: Closure) -> Needs:
        def get(key: str, default: Any) -> Any:
            value = value_of(self._fields, key, context)
            return default if value is None else value

        tags = get("Tags", _NO_TAGS)
        groups = get("NodeGroups", ())
        checkpoints = bool(get("CheckpointExitCode", 0))
        requirements = closure.requirements
        if (least_mb := get("MinRAM", 0)) > get("Memory", 0):
            # A CE that no pilot has seen yet, and that declares no memory, says 0.
            enough = f"(other.Memory >= {least_mb} || other.Memory == 0)"
            requirements = f"({requirements}) && {enough}" if requirements else enough
        return Needs(
            **{field: value for name, field in _AS_GIVEN if (value := get(name, None)) is not None},
            node_groups=groups,
            cpu_limit_seconds=get("CPUTimeLimit", 0),
            file_system=get("SharedFileSystem", ""),
            checkpoints=checkpoints,
            pilot_level=4 if checkpoints else self._level or int(any(get(key, 0) for key in LEVEL_1)),
            container=bool(get("Container", "")),
            credential=get("DelegatedCredential", False),
            cores=sum(group.nodes * group.processes for group in groups)
            or get(_CORES[0], 0)
            or max(1, tags.cores, *(get(key, 0) for key in _CORES[1:])),
            memory_mb=get("Memory", tags.memory_mb),
            gpus=get("GPUs", tags.gpus),
            expected_seconds=self._expected_seconds or get("CPUTime", 0) or get("ElapsedTimeLimit", 0),
            time_is_computed=bool(self._expected_seconds),
            tags=tags.capabilities,
            requirements=requirements,
            rank=closure.rank,
            attributes=closure.attributes,
        )


class Job:
    """A plain job, a node, or the pattern of all the subjobs of one parent."""

    def __init__(
        self, fields: Fields, needs: NeedsMaker, position: Position, subfolder: Slot | None = None
    ) -> None:
        self.fields = fields
        self.needs = needs
        self.position = position
        self._subfolder = subfolder

    def _varies(self, *keys: str) -> bool:
        return any(self.fields[key].slots for key in keys if key in self.fields)

    @cached_property
    def _labels(self) -> tuple[Label, list[tuple[int, Field, str]]]:
        """The constant parts, and for each of the others its position, its field and its default."""
        defaults = {"JobName": self.position.node_name, "JobGroup": "", "JobType": "User"}
        texts, varying = [], []
        for position, (key, default) in enumerate(defaults.items()):
            if self._varies(key):
                varying.append((position, self.fields[key], default))
            texts.append(default if self._varies(key) else value_of(self.fields, key) or default)
        return Label(*texts), varying

    def label(self, index: int, job_id: int | str) -> Label:
        label, varying = self._labels
        if not varying:
            return label
        context = (index, str(job_id), ())
        texts = list(label)
        for position, source, default in varying:
            texts[position] = source.get(context) or default
        return Label(*texts)

    @cached_property
    def _constant_retries(self) -> Retries | None:
        return None if self._varies("RetryCount", "ShallowRetryCount") else self._retries(FIRST)

    def _retries(self, context: Context) -> Retries:
        shallow = value_of(self.fields, "ShallowRetryCount", context)
        payload = value_of(self.fields, "RetryCount", context) or 0
        return Retries(payload, _RETRIES.shallow if shallow is None else max(0, shallow))

    def retries(self, index: int) -> Retries:
        return self._constant_retries or self._retries((index, "%j", ()))

    @cached_property
    def _payload_parts(self) -> tuple[dict[str, Any], list[Field]]:
        parts = {"folder": self.position.folder, "node_inputs": self.position.node_inputs}
        varying = []
        for key, convert in PAYLOAD.items():
            if self._varies(key):
                varying.append(self.fields[key])
            elif value := value_of(self.fields, key):
                parts |= convert(value)
        return parts, varying

    @cached_property
    def _constant_payload(self) -> Payload | None:
        parts, varying = self._payload_parts
        return None if varying or self._subfolder or self.position.events else make_payload(dict(parts))

    def payload(self, index: int, job_id: int | str, input_data: Sequence[str] | None) -> Payload:
        if input_data is None and self._constant_payload:
            return self._constant_payload
        constant, varying = self._payload_parts
        parts = constant.copy()
        context = (index, str(job_id), input_data or ())
        for source in varying:
            if value := source.get(context):
                parts |= PAYLOAD[source.name](value)
        if "executable" not in parts:
            raise self.fields["Executable"].error("it is empty", context)
        if input_data is not None:
            parts["input_data"], parts["input_query"] = tuple(input_data), ""
        if events := self.position.events:
            parts["first_event"], parts["events"] = events.range_of(index)
        if self._subfolder:
            parts["output_subfolder"] = self._subfolder.text(context)
        return make_payload(parts)

    def attributes(self, index: int) -> dict[str, Any]:
        context = (index, "%j", ())
        shown = {}
        for source in self.fields.values():
            is_hidden = source.kind is values.STRUCTURE or source.entry.role == "implied"
            if not is_hidden and (value := source.shown(context)) is not None:
                shown[source.name] = value
        needs, plain = self.needs.get(index), Needs()
        for key, name in (("NumberOfProcessors", "cores"), ("Memory", "memory_mb"), ("GPUs", "gpus")):
            if getattr(needs, name) != getattr(plain, name):
                shown[key] = getattr(needs, name)
        if needs.expected_seconds:
            shown["CPUTime"] = needs.expected_seconds
        return shown
