"""Fetches an attempt's data, an item at a time, from the first place that has a good copy."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Callable

from dirac_wms.pilot.copier import Copier
from dirac_wms.pilot.courier import Courier
from dirac_wms.pilot.directions import Directions
from dirac_wms.pilot.miss import BadCopy, Miss
from dirac_wms.pilot.mover import Mover, explain, verify
from dirac_wms.pilot.verdict import Verdict
from dirac_wms.wire.staging import INPUTS_PATH, Fault, InputPage, Place, StagedInput

# More would not fit in a call. The next attempt reports the rest.
_MAX_FAULTS = 40_000
_JOB_SOURCE = "job:"


class Fetcher:
    """It blocks. `faults` is true whatever `run` raises."""

    def __init__(self, folder: str, courier: Courier, copier: Copier, is_merge: bool) -> None:
        self.faults: list[Fault] = []
        self.arrival = f"{folder}/arriving"
        self._courier = courier
        self._is_merge = is_merge
        self._directions = Directions(courier, INPUTS_PATH, "lost")
        self._mover = Mover(courier, copier, folder, self._directions.renew)
        self._loss: Verdict | None = None

    def run(self, install: Callable[[StagedInput], object]) -> None:
        """Calls `install` with each item at `arrival`. A Verdict names the first that can't be had."""
        # Jobs whose output is lost run again, and should do so all at once.
        goes_on = self._is_merge
        after = 0
        while True:
            page: InputPage = self._directions.ask({"after": after})
            goes_on = goes_on or any(map(_comes_from_a_job, page["items"]))
            for index, item in enumerate(page["items"]):
                self._courier.check()
                if self._obtain(self._renewed(item, index)):
                    install(item)
                elif self._loss and not goes_on:
                    raise self._loss
            if not (after := page["next"]):
                break
        if self._loss:
            raise self._loss

    def _renewed(self, item: StagedInput, index: int) -> StagedInput:
        items: list[StagedInput] = self._directions.current()["items"]
        same = index < len(items) and items[index].get("sha256") == item.get("sha256")
        return items[index] if same else item

    def _obtain(self, item: StagedInput) -> bool:
        """Whether the item has arrived, and is still of use."""
        misses: list[tuple[Place, Miss]] = []
        giver = self._decode(item, misses) if "data" in item else self._fetch(item, misses)
        bad = dict.fromkeys(place["element"] for place, miss in misses if isinstance(miss, BadCopy))
        # Such a fault makes a job run again, which only a certain loss is worth.
        is_costly = self._is_merge or _comes_from_a_job(item)
        is_certain = giver is None and all(isinstance(miss, BadCopy) for _, miss in misses)
        if "source" in item and (is_certain or not is_costly) and len(self.faults) < _MAX_FAULTS:
            # A folder that this node hasn't mounted is no fault of an element that gave the file otherwise.
            self.faults += ({"source": item["source"], "element": name} for name in bad if name != giver)
        if giver is None and self._loss is None:
            cause = explain(misses) or "there is no copy of it"
            self._loss = Verdict("lost", f"Can't fetch {item['name']}: {cause}")
        return self._loss is None

    def _decode(self, item: StagedInput, misses: list[tuple[Place, Miss]]) -> str | None:
        data = base64.b64decode(item["data"])
        try:
            verify(item, len(data), hashlib.sha256(data).hexdigest())
        except Miss as miss:
            misses.append(({"element": "", "way": "server", "address": ""}, miss))
            return None
        with open(self.arrival, "wb") as file:
            file.write(data)
        return ""

    def _fetch(self, item: StagedInput, misses: list[tuple[Place, Miss]]) -> str | None:
        """The element that gave it. One that is down isn't waited for again with each of many files."""
        for place in sorted(item.get("places", ()), key=self._mover.is_ailing):
            try:
                if self._loss and self._mover.is_ailing(place):
                    raise Miss("it doesn't answer")
                self._mover.fetch(place, item, self.arrival)
                return place["element"]
            except Miss as miss:
                misses.append((place, miss))
        return None


def _comes_from_a_job(item: StagedInput) -> bool:
    return item.get("source", "").startswith(_JOB_SOURCE)
