"""Talks to one GRAM gatekeeper and to its job managers."""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import msgspec

from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.batch.gram.rsl import quote
from dirac_wms.agents.batch.grid_security import check_proxy
from dirac_wms.agents.batch.runner import Runner
from dirac_wms.agents.settings import CeSettings

Verb = Literal["ping", "request", "commit", "status", "cancel", "release"]

# Job states and error codes, as in globus_gram_protocol_constants.h.
PENDING, ACTIVE, FAILED, DONE, SUSPENDED, UNSUBMITTED, STAGE_IN, STAGE_OUT = (1 << bit for bit in range(8))
WAITING_FOR_COMMIT = 110
# Its state file is missing, or can't be read, as after a full disk. No manager can follow it again.
FORGOTTEN = (121, 122)
_NO_CONNECTION = 79
# The manager stopped following the job, had its proxy expire, or doesn't know it. The job may still run.
_DROPPED = (130, 131, 156)
_ADVICE = {
    7: "check the CA folder, and that the site admits the proxy's owner",
    12: "the gatekeeper may be down",
    _NO_CONNECTION: "the gatekeeper may be down",
}
_PROGRAM = str(Path(__file__).with_name("calls.py"))
# So that a command ends well within its time-out. A fork job manager takes 5 seconds to cancel a job.
_CALLS_IN_A_COMMAND: dict[Verb, int] = {"status": 200, "release": 100, "commit": 20}
_SLOW_CALLS_IN_A_COMMAND = 2


class Reply(msgspec.Struct, frozen=True):
    code: int  # why the call failed
    state: int
    failure: int  # why the job failed
    contact: str
    words: str

    @property
    def is_unmanaged(self) -> bool:
        return (self.code or self.failure) in (_NO_CONNECTION, *_DROPPED)


class GramClient:
    """Thread-safe."""

    def __init__(self, settings: CeSettings, gatekeeper: str, proxy: str, ca_folder: str) -> None:
        variables = {**settings.environment, "X509_USER_PROXY": proxy, "X509_CERT_DIR": ca_folder}
        self._runner = Runner(msgspec.structs.replace(settings, environment=variables))
        self._at_once = settings.max_commands
        self._gatekeeper = gatekeeper
        self._proxy = proxy
        # By its first contact, where a job is since its manager was restarted.
        self._moved: dict[str, str] = {}

    def ping(self) -> None:
        (reply,) = self._call("ping", [(self._gatekeeper, "")])
        if reply.code:
            raise Rejected(self.complaint(reply))

    def request(self, rsl: str) -> str:
        """The contact of a job that waits for `commit`. After any failure no job can run."""
        try:
            (reply,) = self._call("request", [(self._gatekeeper, rsl)])
        except Uncertain as error:
            raise Rejected(error.message) from None
        if reply.code != WAITING_FOR_COMMIT or not reply.contact:
            raise Rejected(self.complaint(reply))
        return reply.contact

    def start(self, rsl: str, gatekeeper: str) -> None:
        """Starts a job that needs no commit, and that GRAM forgets when it ends."""
        (reply,) = self._call("request", [(gatekeeper, rsl)])
        if reply.code:
            raise BatchError(self.complaint(reply))

    def send(self, verb: Verb, contacts: Sequence[str]) -> list[Reply]:
        """To each job, even if its manager has gone. A code in FORGOTTEN means that the job has too."""
        replies = dict(zip(contacts, self._to_jobs(verb, contacts), strict=True))
        if lost := [contact for contact, reply in replies.items() if reply.code == _NO_CONNECTION]:
            manager = self._find_manager()
            self._moved |= {c: urlsplit(c)._replace(netloc=manager).geturl() for c in lost}
            replies.update(zip(lost, self._to_jobs(verb, lost), strict=True))
        # Only these, because a job manager dies when it is asked to restart a job that it is following.
        dropped = [contact for contact, reply in replies.items() if (reply.code or reply.failure) in _DROPPED]
        restarts = [(self._gatekeeper, f"&(restart = {quote(contact)})") for contact in dropped]
        replies.update(zip(dropped, self._call("request", restarts), strict=True))
        revived = [c for c in dropped if replies[c].contact and replies[c].code in (0, WAITING_FOR_COMMIT)]
        self._moved |= {contact: replies[contact].contact for contact in revived}
        self._to_jobs("commit", revived)
        replies.update(zip(revived, self._to_jobs(verb, revived), strict=True))
        return [replies[contact] for contact in contacts]

    def forget(self, contacts: Sequence[str]) -> None:
        for contact in contacts:
            self._moved.pop(contact, None)

    def complaint(self, reply: Reply) -> str:
        code = reply.code or reply.failure
        advice = f"; {_ADVICE[code]}" if code in _ADVICE else ""
        return f"GRAM at {self._gatekeeper}: {reply.words[:600]} (error {code}){advice}"

    def close(self) -> None:
        self._runner.close()

    def _find_manager(self) -> str:
        """Its host and port, from a job that is never committed. A new one takes on the old jobs."""
        contact = self.request('&(executable = "/bin/true")(two_phase = 60)')
        self._to_jobs("cancel", [contact])
        self._to_jobs("release", [contact])
        return urlsplit(contact).netloc

    def _to_jobs(self, verb: Verb, contacts: Sequence[str]) -> list[Reply]:
        return self._call(verb, [(self._moved.get(contact, contact), "") for contact in contacts])

    def _call(self, verb: Verb, calls: Sequence[tuple[str, str]]) -> list[Reply]:
        if not calls:
            return []
        check_proxy(self._proxy)
        size = _CALLS_IN_A_COMMAND.get(verb, _SLOW_CALLS_IN_A_COMMAND)
        parts = [[(verb, *call) for call in calls[at : at + size]] for at in range(0, len(calls), size)]
        with ThreadPoolExecutor(self._at_once) as pool:
            return [reply for replies in pool.map(self._run, parts) for reply in replies]

    def _run(self, calls: Sequence[tuple[Verb, str, str]]) -> list[Reply]:
        try:
            result = self._runner.run([sys.executable, "-IS", _PROGRAM], stdin=msgspec.json.encode(calls))
        except BatchError as error:
            raise type(error)(f"GRAM at {self._gatekeeper}: {error.message}") from None
        try:
            return msgspec.json.decode(result.data, type=list[Reply])
        except msgspec.DecodeError:
            raise Uncertain(f"GRAM at {self._gatekeeper}: {result.complaint}") from None
