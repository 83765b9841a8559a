"""Requests to an ARC CE's REST interface."""

import contextlib
import http.client
import json
import re
import socket
import ssl
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import SplitResult

import jwt

from dirac_wms.agents.batch import delivery, grid_security
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.settings import CeSettings

# ARC reads at most a megabyte of ids, and an id has up to 54 characters.
_IDS_IN_A_REQUEST = 10_000
_REPLY_BYTES = 64 * 1024 * 1024
# The second is how ARC 6 answers someone whom it maps to no account.
_REFUSALS = re.compile(r"^40[13] |can't be assigned configuration")


@dataclass(frozen=True, slots=True)
class Answer:
    code: int
    reason: str
    length: int  # of the content, which a HEAD doesn't send
    data: bytes


def listed(node: Any, *path: str) -> list[Any]:
    """Whatever is at the path. ARC 6 writes a list of one as that one, and an empty list as nothing."""
    found = node if isinstance(node, list) else [node] if node else []
    if not path:
        return found
    return [leaf for each in found if isinstance(each, dict) for leaf in listed(each.get(path[0]), *path[1:])]


class Rest:
    """Thread-safe. Credentials are read for each request, so renewing one needs no restart."""

    def __init__(
        self, settings: CeSettings, url: SplitResult, ca_folder: str, proxy: str, token_file: str
    ) -> None:
        self.name = f"ARC at {url.netloc}"
        self._url, self._ca_folder, self._proxy, self._token_file = url, ca_folder, proxy, token_file
        self._seconds = settings.command_timeout_seconds
        self._turns = threading.Semaphore(settings.max_commands)
        self._open: set[socket.socket] = set()
        self._closed = False

    def identity(self) -> str:
        return grid_security.check_proxy(self._proxy) if self._proxy else f"the token in {self._token_file}"

    def send(
        self, method: str, path: str, body: bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> Answer:
        """Any answer but success or Not Found is an error."""
        sent = {"Accept": "application/json", **(headers or {})}
        if self._token_file:
            sent["Authorization"] = f"Bearer {self._token()}"
        with self._turns, contextlib.closing(self._connect()) as connection:
            link = connection.sock
            self._open.add(link)
            try:
                if self._closed:
                    raise Rejected("the agent is stopping")
                connection.request(method, f"{self._url.path}/{path}", body, sent)
                reply = connection.getresponse()
                length = reply.getheader("Content-Length", "")
                data = reply.read(_REPLY_BYTES)
                if reply.length:
                    raise http.client.IncompleteRead(data, reply.length)
            except (OSError, http.client.HTTPException) as error:
                raise Uncertain(self._broken(error)) from None
            finally:
                self._open.discard(link)
        answer = Answer(reply.status, reply.reason, int(length) if length.isdecimal() else len(data), data)
        if answer.code >= HTTPStatus.MULTIPLE_CHOICES and answer.code != HTTPStatus.NOT_FOUND:
            raise Rejected(self.complaint(answer))
        return answer

    def ask(self, method: str, path: str, body: bytes | None = None, kind: str = "application/json") -> Any:
        answer = self.send(method, path, body, {"Content-Type": kind} if body else {})
        if answer.code == HTTPStatus.NOT_FOUND:
            raise Rejected(f"{self.complaint(answer)}; check options.url")
        try:
            return json.loads(answer.data.decode(errors="replace").strip() or "{}", strict=False)
        except ValueError:
            raise Uncertain(f"{self.name} didn't answer in JSON: {answer.data[:100]!r}") from None

    def act(self, action: str, ids: Sequence[str]) -> dict[str, dict[str, Any]]:
        """By id, the answer for each job that ARC knows. Raises BatchError if any job has no good answer."""
        answers: dict[str, dict[str, Any]] = {}
        for start in range(0, len(ids), _IDS_IN_A_REQUEST):
            body = json.dumps({"job": [{"id": each} for each in ids[start : start + _IDS_IN_A_REQUEST]]})
            jobs = listed(self.ask("POST", f"jobs?action={action}", body.encode()), "job")
            answers |= {str(job.get("id")): job for job in jobs if isinstance(job, dict)}
        codes = {each: str(answers.get(each, {}).get("status-code")) for each in ids}
        for each, code in codes.items():
            if code != "404" and not code.startswith("2"):
                reason = answers.get(each, {}).get("reason", "no answer")
                raise BatchError(f"{self.name}, asked to {action} job {each}: {reason}")
        return {each: answers[each] for each, code in codes.items() if code != "404"}

    def complaint(self, answer: Answer) -> str:
        said = f"{answer.code} {answer.reason}"
        detail = " ".join(re.sub(r"<[^>]*>", " ", answer.data[:2000].decode(errors="replace")).split())
        if detail and detail not in said:
            said += f": {detail[:300]}"
        if _REFUSALS.search(said):
            return f"{self.name} doesn't authorise {self.identity()}: {said}"
        return f"{self.name}: {said}"

    def close(self) -> None:
        self._closed = True
        for link in list(self._open):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(link, socket.SHUT_RDWR)

    def _connect(self) -> http.client.HTTPSConnection:
        context = grid_security.tls_context(self._ca_folder, self._proxy)
        connection = http.client.HTTPSConnection(self._url.netloc, timeout=self._seconds, context=context)
        try:
            connection.connect()
        except ssl.SSLCertVerificationError as error:
            raise Rejected(
                f"{self.name} has a certificate that fails against {self._ca_folder}: {error.verify_message}"
            ) from None
        except OSError as error:
            raise Rejected(self._broken(error)) from None
        return connection

    def _broken(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"{self.name} gave no answer in {self._seconds:g} s"
        if isinstance(error, ssl.SSLError | ConnectionResetError | BrokenPipeError):
            return f"{self.name} broke off, as it does when it doesn't trust a credential: {error}"
        return f"can't reach {self.name}: {error}"

    def _token(self) -> str:
        token = delivery.read_secret(self._token_file)
        if not re.fullmatch(r"[\w.~+/=-]+", token, re.ASCII):
            raise Rejected(f"{self._token_file} doesn't hold a bearer token")
        # ARC answers an expired token just as it does a stranger's.
        with contextlib.suppress(jwt.PyJWTError, KeyError, TypeError):
            if jwt.decode(token, options={"verify_signature": False})["exp"] <= time.time():
                raise Rejected(f"the token in {self._token_file} has expired; put a new one there")
        return token
