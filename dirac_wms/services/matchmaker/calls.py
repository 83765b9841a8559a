"""One pilot's `sync` call, checked before it joins a batch."""

import msgspec

from dirac_wms.core.errors import BadInput
from dirac_wms.core.limits import MESSAGE_CHARACTERS
from dirac_wms.services.live.updates import checked_words
from dirac_wms.services.matching.resources import Resource, Room
from dirac_wms.services.matchmaker.reports import CheckedReport, node_json
from dirac_wms.services.scheduling.planner import Offer
from dirac_wms.wire.messages import PROTOCOL, SyncRequest

_DECODER = msgspec.json.Decoder(SyncRequest)


class Call:
    def __init__(self, pilot_id: int, request: SyncRequest) -> None:
        if request["protocol"] != PROTOCOL:
            raise BadInput(f"this server speaks the pilot protocol {PROTOCOL}, not {request['protocol']}")
        if not 0 <= request["sequence"] < 2**63:
            raise BadInput("the call's sequence number is out of range")
        self.pilot_id = pilot_id
        self.request = request
        self.holding = set(request["holding"])
        self.reports = [CheckedReport(report) for report in request["reports"]]
        self.words = checked_words(request.get("live", {}).get("words", []))
        self.leaving = request.get("leaving", "")[:MESSAGE_CHARACTERS]
        self.node_json = node_json(request["node"]) if "node" in request else ""
        # Known once the call has been through a batch, and kept while it is held.
        self.resource: Resource | None = None

    @classmethod
    def decode(cls, pilot_id: int, body: bytes) -> "Call":
        try:
            return cls(pilot_id, _DECODER.decode(body))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadInput(f"the sync call can't be read: {error}") from None

    def offer(self) -> Offer | None:
        request = self.request
        if self.resource is None or self.leaving:
            return None
        if self.resource.shape.mode == "direct":
            slots = request.get("batch_slots", 0)
            return Offer(self.resource, self.resource.total, batch_slots=slots) if slots > 0 else None
        if "free" not in request:
            return None
        free = Room(**request["free"], seconds=request.get("seconds_left", float("inf")))
        return Offer(self.resource, free, request.get("unstarted", 0))
