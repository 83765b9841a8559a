"""Finds an issuer's token by the rules of WLCG Bearer Token Discovery."""

import os
import re
import stat

from dirac_wms.core.errors import BadInput

_TOKEN_BYTES = 16 * 1024
_LAST_RESORT = "/tmp"
# C's `isspace`, as the rules say. Python's own `strip` takes more.
_WHITESPACE = " \f\n\r\t\v"


def discover_token(file: str = "") -> str:
    """The first token in BEARER_TOKEN, BEARER_TOKEN_FILE and the usual files, or empty if there is none.

    With `file`, only that is read. An empty place is passed over. One that holds anything but a token, and
    a named file that can't be read, raise BadInput.
    """
    if file:
        return _read(file, is_named=True)
    token = _checked(os.environ.get("BEARER_TOKEN", ""), "BEARER_TOKEN")
    if not token and (named := os.environ.get("BEARER_TOKEN_FILE")):
        token = _read(named, is_named=True)
    return token or next(filter(None, (_read(path, is_named=False) for path in _usual_files())), "")


def places_searched() -> str:
    """For a message that says that no token was found."""
    *others, last = "BEARER_TOKEN", "BEARER_TOKEN_FILE", *_usual_files()
    return f"{', '.join(others)} or {last}"


def _usual_files() -> list[str]:
    folders = filter(None, (os.environ.get("XDG_RUNTIME_DIR"), _LAST_RESORT))
    return [os.path.join(folder, f"bt_u{os.geteuid()}") for folder in folders]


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
        if isinstance(error, FileNotFoundError | NotADirectoryError) and not is_named:
            return ""
        raise BadInput(f"the token file {path} can't be read: {error.strerror}") from None


def _checked(text: str, source: str) -> str:
    token = text.strip(_WHITESPACE)
    if token and (len(text) > _TOKEN_BYTES or not re.fullmatch(r"[A-Za-z0-9._~+/-]+=*", token)):
        raise BadInput(f"{source} holds something other than one bearer token")
    return token
