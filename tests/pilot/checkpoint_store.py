"""The checkpoint routes of a ScriptedServer. Its jobs share one checkpoint, as attempts of one job do."""

import hashlib
import json
from urllib.parse import parse_qsl

CODE = 85


def saves(*files):
    return {"checkpoint": {"files": list(files or ["state"]), "exit_code": CODE}}


class CheckpointStore:
    def __init__(self, server):
        self.offers, self.asked = [], []
        self.data = self.last = None
        server.intercept = self._answer

    def _answer(self, request):
        path, _, query = request.path.partition("?")
        if path.endswith("/resume"):
            self.asked.append(asked := json.loads(request.data))
            if self.last and (
                asked["damaged"] == self.last["sha256"] or asked["made_from"] != self.last["made_from"]
            ):
                self.last = None
            request.answer(self.last or {})
        elif "/checkpoint/" not in path:
            return False
        elif request.command == "GET":
            request.answer(self.data) if self.data else request.refuse(404, "not_found")
        else:
            offer = dict(parse_qsl(query), sha256=hashlib.sha256(request.data).hexdigest())
            assert path.endswith(offer["sha256"])
            self.data, self.last = request.data, offer | {"serial": int(offer["serial"])}
            self.offers.append(self.last)
            request.answer(True)
        return True
