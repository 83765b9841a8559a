"""Finds the server: in the environment, else in what `dirac-wms login` saved."""

import contextlib
import os
from functools import partial

from dirac_wms.client.bearer import with_bearer_token
from dirac_wms.core.errors import BadInput, NotAuthenticated
from dirac_wms.wire.endpoint import Endpoint, split_urls
from dirac_wms.wire.proof import is_jwt

LOGIN_BYTES = 16 * 1024


def make_endpoint(url: str, token: str, fingerprint: str) -> Endpoint:
    try:
        return Endpoint(url, token, fingerprint)
    except ValueError as error:
        raise BadInput(str(error)) from None


def read_login(text: str) -> Endpoint:
    try:
        return Endpoint.from_login_string(text)
    except ValueError as error:
        raise BadInput(str(error)) from None


def login_path() -> str:
    folder = os.environ.get("XDG_CONFIG_HOME", "")
    if not os.path.isabs(folder):
        folder = os.path.expanduser("~/.config")
    return os.path.join(folder, "dirac-wms", "login")


def find_endpoint() -> Endpoint:
    """A saved token or fingerprint is only ever used for the servers that it was saved with.

    An issuer's token is looked for only if there is none of ours, as it may be meant for something else.
    """
    url, token, fingerprint = (
        os.environ.get(f"DIRAC_WMS_{name}", "").strip() for name in ("URL", "TOKEN", "FINGERPRINT")
    )
    can_prove = all(each.startswith("http:") for each in split_urls(url)) and not is_jwt(token)
    if url and token and (fingerprint or can_prove):
        return make_endpoint(url, token, fingerprint)
    saved = _saved_login()
    if saved and not set(split_urls(url)) <= set(split_urls(saved.url)):
        saved = None
    if saved:
        url, token, fingerprint = url or saved.url, token or saved.token, fingerprint or saved.fingerprint
    if not url:
        raise NotAuthenticated(
            "no server is known: use `dirac-wms login`, or set DIRAC_WMS_URL and DIRAC_WMS_TOKEN"
        )
    endpoint = make_endpoint(url, token, fingerprint)
    endpoint = endpoint if token else with_bearer_token(endpoint)
    # A login that relies on a CA stays so, and another token's server says nothing about the saved one's.
    if (
        saved
        and endpoint.fingerprint == saved.fingerprint
        and (fingerprint or (token == saved.token and not saved.secure))
    ):
        endpoint.on_new_fingerprint = partial(_save_fingerprint, Endpoint(saved.url, "", saved.fingerprint))
    return endpoint


def save_login(endpoint: Endpoint) -> str:
    """Returns the file."""
    return save_privately(login_path(), endpoint.login_string() + "\n")


def save_privately(path: str, text: str) -> str:
    """Returns the file, which at no moment is half written or readable by others."""
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    draft = f"{path}.{os.urandom(6).hex()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(text)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
    return path


def _save_fingerprint(known: Endpoint, fingerprint: str) -> None:
    """A login that can't be written goes on working, and one that was replaced meanwhile is left alone."""
    with contextlib.suppress(OSError, BadInput):
        saved = _saved_login()
        if saved and (saved.url, saved.fingerprint) == (known.url, known.fingerprint):
            save_login(Endpoint(saved.url, saved.token, fingerprint))
            known.learn(fingerprint)


def _saved_login() -> Endpoint | None:
    path = login_path()
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return Endpoint.from_login_string(file.read(LOGIN_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    except ValueError:
        raise BadInput(f"{path} is damaged: use `dirac-wms login` again") from None
