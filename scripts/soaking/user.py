"""What a user does during the soak, and writes down for the checker."""

import json
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from dirac_wms.client import Client
from dirac_wms.core.errors import Unavailable
from scripts.soaking.grid import Grid
from scripts.soaking.machines import TOP

T = TypeVar("T")

EVIDENCE = TOP / "evidence"
EVENTS_PER_JOB = 3
_MOST_LONE_JOBS = 5000
# A full disk fails payloads, and there are far more faults here than the usual budgets are meant for.
_JDL = f"""Executable = "payload.sh"; Arguments = "{EVIDENCE}"; OutputSandbox = {{"events.txt"}};
RetryCount = 50; ShallowRetryCount = 50;"""


def insist(call: Callable[[], T]) -> T:
    """Repeats it through outages. Any other error ends the soak."""
    while True:
        try:
            return call()
        except Unavailable:
            threading.Event().wait(0.2)


class User:
    def __init__(self, grid: Grid, subjobs: int) -> None:
        self.subjobs = subjobs
        self._grid = grid
        self._calm = threading.Event()
        self._journal_bytes = self._furthest = 0
        EVIDENCE.mkdir()
        (EVIDENCE / "journal").touch()
        shutil.copy(Path(__file__).with_name("payload.sh"), TOP)
        self.allow(0)

    def submit_campaign(self) -> int:
        events = self.subjobs * EVENTS_PER_JOB - 1
        (EVIDENCE / "asked.json").write_text(json.dumps({"events": events, "subjobs": self.subjobs}))
        split = f"Splittable = true; NbEvents = {events}; EventsPerJob = {EVENTS_PER_JOB};"
        with self._client() as client:
            return self._submit(client, "campaign", f"{split} MergeFanIn = {max(self.subjobs // 40, 50)};")

    def submit_lone_jobs(self) -> None:
        """Until the faults are over. These end and are archived in the thick of them."""
        with self._client() as client:
            for number in range(_MOST_LONE_JOBS):
                self._submit(client, f"lone-{number}", "")
                if self._calm.wait(0.25):
                    return

    def allow(self, subjobs: int) -> None:
        """Those beyond this many run slowly."""
        (EVIDENCE / "pace.new").write_text(f"{subjobs} {self.subjobs - 1}\n")
        (EVIDENCE / "pace.new").replace(EVIDENCE / "pace")

    def furthest_begun(self) -> int:
        with (EVIDENCE / "journal").open("rb") as journal:
            journal.seek(self._journal_bytes)
            for line in journal:
                if line.endswith(b"\n"):
                    self._journal_bytes += len(line)
                    self._furthest = max(self._furthest, int(line.split()[3]))
        return self._furthest

    def declare_calm(self) -> None:
        self._calm.set()
        self.allow(self.subjobs)
        (EVIDENCE / "calm").touch()

    def fetch_results(self, campaign: int) -> None:
        with self._client() as client:
            report = insist(lambda: client.session.call("getAccounting"))
            (EVIDENCE / "accounting.json").write_text(json.dumps(report))
            insist(lambda: client.output(campaign, EVIDENCE / "output"))

    def _client(self) -> Client:
        return self._grid.client(self._grid.user_token)

    def _submit(self, client: Client, name: str, attributes: str) -> int:
        path = TOP / "job.jdl"
        path.write_text(f'{_JDL} JobName = "{name}"; {attributes}')
        job = insist(lambda: client.submit(path, request_id=name))["JobID"]
        with (EVIDENCE / "acknowledged").open("a") as file:
            file.write(f"{name} {job}\n")
        return job
