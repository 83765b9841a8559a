"""Which service answers a request, and which requests may be held open."""

import re
from functools import lru_cache

from dirac_wms.api.operations.effects import Effect, effect_of
from dirac_wms.services.servers.roles import Service
from dirac_wms.wire import messages, startup

_API = "/api/v1/"
_PILOTS_PATHS = (messages.SYNC_PATH, startup.LOG_PATH, f"{_API}attempts/")
_OPERATION = re.compile(rf"{_API}([A-Za-z]{{1,100}})")
_BY_EFFECT = {Effect.GREETS: None, Effect.SUBMITS: Service.RECEIVER, Effect.SERVES: Service.MATCH_MAKER}
_effect_of = lru_cache(1000)(effect_of)


def may_be_held(route: str) -> bool:
    """All of these are safe to break off."""
    name = route.removeprefix(_API)
    return name in ("sync", "pollDemand") or (len(name) <= 100 and _effect_of(name) is Effect.READS)


def service_of(route: str) -> Service | None:
    """None for what every server answers."""
    if route.startswith(_PILOTS_PATHS):
        return Service.MATCH_MAKER
    if route.startswith(f"{_API}sandboxes/"):
        return Service.RECEIVER
    if operation := _OPERATION.fullmatch(route):
        return _BY_EFFECT.get(_effect_of(operation[1]), Service.MONITORING)
    return Service.MONITORING if route.startswith((_API, "/RPC2")) else None
