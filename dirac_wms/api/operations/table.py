"""The table of operations. A function's signature gives its arguments, their checks and its schema."""

import asyncio
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar, get_type_hints

import msgspec

from dirac_wms.api.http.auth import audited
from dirac_wms.api.http.threads import on_storage
from dirac_wms.api.longpoll.subscriptions import Subscriptions
from dirac_wms.api.longpoll.watch import Watch
from dirac_wms.core.errors import BadInput, NotFound
from dirac_wms.core.identity import Caller, Right, Role
from dirac_wms.core.settings import unknown_name
from dirac_wms.services.auth.near_names import near_names
from dirac_wms.services.wms import Wms

F = TypeVar("F", bound=Callable[..., Any])

USERS = frozenset({Role.USER, Role.OPERATOR})
AGENTS = frozenset({Role.AGENT, Role.OPERATOR})
PILOTS = frozenset({Role.PILOT})
OPERATORS = frozenset({Role.OPERATOR})


class Effect(Enum):
    """It decides the scope that a token needs, the audit trail, and which service answers."""

    GREETS = auto()  # gives nothing that the token doesn't
    READS = auto()
    SUBMITS = auto()  # adds work of the caller's own
    SERVES = auto()  # an agent's routine
    CANCELS = auto()
    CHANGES = auto()

    @property
    def is_action(self) -> bool:
        """Whether it belongs in the audit trail, when an operator or an agent does it."""
        return self in (Effect.CANCELS, Effect.CHANGES)


# What a token that is narrowed by scopes needs.
_RIGHTS = {
    Effect.READS: Right.READ,
    Effect.SUBMITS: Right.CREATE,
    Effect.SERVES: Right.MODIFY,
    Effect.CANCELS: Right.CANCEL,
    Effect.CHANGES: Right.MODIFY,
}


@dataclass(frozen=True, slots=True)
class Address:
    """How other machines reach this server."""

    url: str
    fingerprint: str


@dataclass(frozen=True, slots=True)
class Context:
    wms: Wms
    watch: Watch
    address: Address
    caller: Caller
    idle_pilots: Callable[[], int]  # that are in touch with this server, and have a free core
    subscriptions: Subscriptions
    warnings: list[str] = field(default_factory=list)  # for the caller, beside the result

    def check_spelling(self, group: str = "", owners: Iterable[str] = (), sites: Iterable[str] = ()) -> None:
        self.warnings.extend(near_names(self.wms.db, self.caller, group, owners, sites))


def _camel(name: str) -> str:
    return re.sub(r"_(.)", lambda letter: letter[1].upper(), name)


class Operation:
    def __init__(
        self, name: str, roles: frozenset[Role], effect: Effect, function: Callable[..., Any], storage: bool
    ) -> None:
        self._in_thread = on_storage if storage else asyncio.to_thread
        self.name = name
        self.roles = roles
        self.effect = effect
        self.summary = inspect.getdoc(function) or ""
        self._function = function
        hints = get_type_hints(function, include_extras=True)
        self.result = hints["return"]
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self.argument_names = [_camel(parameter.name) for parameter in parameters]
        self.arguments: Any = msgspec.defstruct(
            name,
            [
                (p.name, hints[p.name]) if p.default is p.empty else (p.name, hints[p.name], p.default)
                for p in parameters
            ],
            rename=_camel,
            forbid_unknown_fields=True,
        )

    def from_json(self, body: bytes) -> Any:
        try:
            return msgspec.json.decode(body or b"{}", type=self.arguments)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self._wrong(error) from None

    def from_positions(self, values: Sequence[Any]) -> Any:
        if len(values) > len(self.argument_names):
            raise BadInput(f"{self.name} takes at most {len(self.argument_names)} arguments")
        named = {
            name: value for name, value in zip(self.argument_names, values, strict=False) if value is not None
        }
        try:
            return msgspec.convert(named, self.arguments, strict=False)
        except (msgspec.ValidationError, RecursionError) as error:
            raise self._wrong(error) from None

    async def run(self, context: Context, arguments: Any) -> Any:
        call = partial(self._call, context, arguments)
        with context.wms.db.meters.operation_seconds.labels(self.name).time():
            if self.effect.is_action:
                return await audited(context.wms.audit, context.caller, self.name, arguments, call)
            return await call()

    async def _call(self, context: Context, arguments: Any) -> Any:
        """A plain function runs in a thread. A coroutine runs on the reactor, and must not block."""
        values = msgspec.structs.astuple(arguments)
        if inspect.iscoroutinefunction(self._function):
            return await self._function(context, *values)
        return await self._in_thread(self._function, context, *values)

    def _wrong(self, error: Exception) -> BadInput:
        return BadInput(
            f"{self.name}({', '.join(self.argument_names)}): {str(error)[:500].replace('`$.', '`')}"
        )


class Table:
    def __init__(self, *parts: "Table") -> None:
        self.operations: dict[str, Operation] = {
            name: op for part in parts for name, op in part.operations.items()
        }

    def add(
        self, roles: frozenset[Role], effect: Effect, name: str = "", storage: bool = False
    ) -> Callable[[F], F]:
        """`storage` marks an operation that may wait for a storage element."""

        def register(function: F) -> F:
            operation = Operation(name or _camel(function.__name__), roles, effect, function, storage)
            self.operations[operation.name] = operation
            return function

        return register

    def find(self, name: str, caller: Caller) -> Operation:
        if name not in self.operations:
            raise NotFound(unknown_name("operation", name[:100], self.operations))
        operation = self.operations[name]
        caller.require_role(operation.roles, name)
        if right := _RIGHTS.get(operation.effect):
            caller.require_right(right, name)
        return operation
