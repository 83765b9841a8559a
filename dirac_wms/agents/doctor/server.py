"""The doctor's dealings with our own server."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from dirac_wms.agents import pilot_job
from dirac_wms.agents.doctor.findings import Fault
from dirac_wms.agents.pilot_files import Start
from dirac_wms.agents.pilot_job import Shape
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.limits import NAME_CHARACTERS
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Refused, WireError
from dirac_wms.wire.transport import Connection

_CALL_SECONDS = 15.0
_SUFFIX = ".doctor"


class Server:
    """Whatever goes wrong is a Fault."""

    def __init__(self, endpoint: Endpoint, site: str) -> None:
        self.endpoint = endpoint
        self.site = site
        self.person = ""  # whose own login it has, once the token is checked

    def check_token(self) -> str:
        # This asks for the same role and site as an agent's calls do, and changes nothing.
        self._call("listPilots", {"site": self.site, "limit": 1})
        me = self._call("whoAmI", {})
        self.person = me["person"]
        return f"{self.endpoint.url} accepts {me['owner']} ({me['role']}) for the site {self.site}"

    @contextlib.contextmanager
    def pilot(self, settings: CeSettings, shape: Shape) -> Iterator[tuple[int, Endpoint, Start]]:
        """A pilot's id, its login, which ends with the block, and the start-up files that it is to run.

        Its CE has a name of its own, so a running agent's registration and demand stay as they are, and
        admits no owner, so the server never gives it a job.
        """
        name = settings.name[: NAME_CHARACTERS - len(_SUFFIX)] + _SUFFIX
        offer = pilot_job.advertisement(settings, shape, 0, "only `dirac-wms doctor` uses it")
        self._call("pollDemand", {"site": self.site, "ces": [{**offer, "name": name, "owners": []}]})
        made = self._call("createPilot", {"site": self.site, "ce": name})
        start = Start(made["sets"]["url"], tuple(made["sets"]["manifests"]))
        try:
            yield made["id"], Endpoint(self.endpoint.url, made["token"], self.endpoint.fingerprint), start
        finally:
            # A server that has gone away must not hide the fault that is being reported.
            with contextlib.suppress(Fault):
                self._call("updatePilot", {"id": made["id"], "ended": "The doctor's check is over"})

    def note_batch_id(self, pilot_id: int, batch_id: str) -> None:
        self._call("updatePilot", {"id": pilot_id, "batchId": batch_id})

    def record(self, pilot_id: int) -> Any:
        (record,) = self._call("listPilots", {"ids": [pilot_id]})
        return record

    def _call(self, operation: str, params: Mapping[str, object]) -> Any:
        try:
            with Connection(self.endpoint, _CALL_SECONDS) as connection:
                return connection.call(operation, params)
        except WireError as error:
            raise Fault(f"the server: {error}", self._advice(error)) from None

    def _advice(self, error: WireError) -> str:
        if isinstance(error, Refused) and error.status in (401, 403):
            return (
                f"Have an operator run `dirac-wms token create NAME --role agent --site {self.site} --login`,"
                " and give the result to `dirac-wms login`. DIRAC_WMS_TOKEN overrules a saved login."
            )
        if isinstance(error, Refused) and error.status == 400:
            return "Correct the CE's setting that the server names."
        return f"Check that the server runs at {self.endpoint.url}, and that your login string is its own."
