"""Which service answers a request, and which requests may be held open."""

from dirac_wms.api.operations import OPERATIONS
from dirac_wms.api.operations.table import Effect
from dirac_wms.services.servers.roles import Service
from dirac_wms.wire import messages, startup

_API = "/api/v1/"
_PILOTS_PATHS = (messages.SYNC_PATH, startup.LOG_PATH, f"{_API}attempts/")
_BY_EFFECT = {Effect.GREETS: None, Effect.SUBMITS: Service.RECEIVER, Effect.SERVES: Service.MATCH_MAKER}
_SERVICES = {
    f"{_API}{name}": _BY_EFFECT.get(operation.effect, Service.MONITORING)
    for name, operation in OPERATIONS.operations.items()
}
_READS = (name for name, operation in OPERATIONS.operations.items() if operation.effect is Effect.READS)
_MAY_BE_HELD = frozenset({"sync", "pollDemand", *_READS})


def may_be_held(route: str) -> bool:
    """All of these are safe to break off."""
    return route.removeprefix(_API) in _MAY_BE_HELD


def service_of(route: str) -> Service | None:
    """None for what every server answers."""
    if route.startswith(_PILOTS_PATHS):
        return Service.MATCH_MAKER
    if route.startswith(f"{_API}sandboxes/"):
        return Service.RECEIVER
    if route in _SERVICES:
        return _SERVICES[route]
    return Service.MONITORING if route.startswith((_API, "/RPC2")) else None
