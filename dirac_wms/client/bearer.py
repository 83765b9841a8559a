"""Finds an issuer's token by the rules of WLCG Bearer Token Discovery."""

import contextlib
import os
import re
import stat

from dirac_wms.core.errors import BadInput, NotAuthenticated
from dirac_wms.wire.dialer import is_loopback
from dirac_wms.wire.endpoint import Endpoint

_TOKEN_BYTES = 16 * 1024


class _Renewed(Endpoint):
    """Looks again for every request, since such a token lasts minutes and `wait` can last days."""

    __slots__ = ("_last",)
    _last: str

    @property
    def token(self) -> str:
        # The file may be half written just now.
        with contextlib.suppress(BadInput):
            self._last = _discover() or self._last
        return self._last

    @token.setter
    def token(self, value: str) -> None:
        self._last = value


def with_bearer_token(server: Endpoint) -> Endpoint:
    token = _discover()
    if not token:
        raise NotAuthenticated(
            f"there is no token for {server.url}: DIRAC_WMS_TOKEN isn't set, "
            f"and no issuer's token is in BEARER_TOKEN, BEARER_TOKEN_FILE or {_usual_file()}"
        )
    if not server.secure and not is_loopback(server.host):
        raise BadInput(
            f"an issuer's token opens other services too, so it isn't sent unencrypted to {server.url}"
        )
    return _Renewed(server.url, token, server.fingerprint)


def _usual_file() -> str:
    return os.path.join(os.environ.get("XDG_RUNTIME_DIR") or "/tmp", f"bt_u{os.geteuid()}")


def _discover() -> str:
    if token := _checked(os.environ.get("BEARER_TOKEN", ""), "BEARER_TOKEN"):
        return token
    named = os.environ.get("BEARER_TOKEN_FILE")
    return (named and _read(named, is_named=True)) or _read(_usual_file(), is_named=False)


def _read(path: str, is_named: bool) -> str:
    # Anybody can put a link or a pipe in /tmp, or a token that would make these jobs theirs.
    flags = os.O_RDONLY | os.O_NONBLOCK | (0 if is_named else os.O_NOFOLLOW)
    try:
        with open(path, "rb", opener=lambda name, _: os.open(name, flags)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise BadInput(f"the token file {path} is not a plain file")
            if not is_named and (status.st_uid != os.geteuid() or status.st_mode & stat.S_IWOTH):
                raise BadInput(f"the token file {path} isn't used, since another user can write it")
            return _checked(file.read(_TOKEN_BYTES + 1).decode("utf-8-sig", "replace"), path)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not is_named:
            return ""
        raise BadInput(f"the token file {path} can't be read: {error.strerror}") from None


def _checked(text: str, source: str) -> str:
    token = text.strip()
    if token and (len(text) > _TOKEN_BYTES or not re.fullmatch(r"[A-Za-z0-9._~+/-]+=*", token)):
        raise BadInput(f"{source} holds something other than one bearer token")
    return token
