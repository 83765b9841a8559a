"""The services that a server can run or leave to others."""

from collections.abc import Iterable
from enum import StrEnum

from dirac_wms.core.errors import BadInput, Misdirected
from dirac_wms.core.settings import unknown_name


class Service(StrEnum):
    RECEIVER = "receiver"
    MATCH_MAKER = "matchmaker"
    MONITORING = "monitoring"
    OPTIMIZER = "optimizer"
    SPLITTER = "splitter"
    REPLICA_MANAGER = "replica-manager"
    ARCHIVER = "archiver"


# Any server may take a duty that isn't listed.
_DUTIES = {
    Service.MATCH_MAKER: ("lease keeper", "quarantine", "log expiry", "speculator"),
    Service.OPTIMIZER: (
        "optimizer",
        "dependency checker",
        "queue assigner",
        "sibling limits",
        "campaign guard",
    ),
    Service.SPLITTER: (
        "splitter",
        "mender",
    ),
    Service.REPLICA_MANAGER: ("replica manager", "copier", "replica cleaner", "replica check"),
    Service.ARCHIVER: ("job monitor", "unarchiver", "expiry", "retention", "sandbox collector", "accounting"),
}
SERVICE_OF_DUTY = {duty: service for service, duties in _DUTIES.items() for duty in duties}


class Services:
    """Those of one server. No names means all."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        wanted = {word.lower() for name in names for word in name.replace(",", " ").split()}
        if unknown := wanted.difference(Service):
            raise BadInput(f"services: {unknown_name('service', min(unknown), list(map(str, Service)))}")
        self.chosen = [service for service in Service if service in wanted or not wanted]
        self.are_all = len(self.chosen) == len(Service)

    def include_duty(self, name: str) -> bool:
        return name not in SERVICE_OF_DUTY or SERVICE_OF_DUTY[name] in self.chosen

    def require(self, service: Service | None) -> None:
        if service and service not in self.chosen:
            raise Misdirected(
                f"this server doesn't run the service {service}, only {', '.join(self.chosen)}: "
                "add the URL of one that does"
            )
