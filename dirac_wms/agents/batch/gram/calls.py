"""A program that makes calls of Globus's GRAM client library: JSON on standard input, and on output.

`globusrun` won't do. It commits a job before it prints the contact, and reports DONE for a job whose
manager is out of reach. This is a process of its own because the library has no time-out.
"""

import ctypes
import json
import sys

_LIBRARY = "libglobus_gram_client.so.3"
_SIGNALS = {"commit": 5, "release": 10}


def call(library: ctypes.CDLL, verb: str, address: bytes, rsl: bytes) -> dict[str, object]:
    state, failure, contact = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p()
    outcome = (ctypes.byref(state), ctypes.byref(failure))
    if verb == "request":
        code = library.globus_gram_client_job_request(address, rsl, 0, None, ctypes.byref(contact))
    elif verb == "status":
        code = library.globus_gram_client_job_status(address, *outcome)
    elif verb == "cancel":
        code = library.globus_gram_client_job_cancel(address)
    elif verb == "ping":
        code = library.globus_gram_client_ping(address)
    else:
        code = library.globus_gram_client_job_signal(address, _SIGNALS[verb], b"commit", *outcome)
    words = library.globus_gram_client_error_string(code or failure.value) or b""
    return {
        "code": code,
        "state": state.value,
        "failure": failure.value,
        "contact": (contact.value or b"").decode(errors="replace"),
        "words": " ".join(words.decode(errors="replace").split()),
    }


def main() -> None:
    try:
        library = ctypes.CDLL(_LIBRARY, ctypes.RTLD_GLOBAL)
    except OSError as error:
        sys.exit(f"{error}; install libglobus-gram-client3 (Debian) or globus-gram-client (EPEL)")
    library.globus_gram_client_error_string.restype = ctypes.c_char_p
    module = ctypes.c_char.in_dll(library, "globus_gram_client_module")
    if library.globus_module_activate(ctypes.byref(module)):
        sys.exit("Globus's client library didn't start: the proxy must be this account's, with mode 0600")
    calls = json.load(sys.stdin)
    json.dump([call(library, verb, to.encode(), rsl.encode()) for verb, to, rsl in calls], sys.stdout)


if __name__ == "__main__":
    main()
