"""Finds the method that works on this node, by trying each. It takes a few milliseconds."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable
from functools import partial

from dirac_wms.pilot.common.confinement import SANDBOX_METHODS
from dirac_wms.pilot.isolation.entry import explain

_PATIENCE_SECONDS = 30
_SAID_CHARACTERS = 200
_WORKS = b"works"


def choose(wanted: str) -> tuple[str, str]:
    """The first method that works among those that `wanted` allows. Otherwise "none", and why."""
    return begin_choosing(wanted)()


def begin_choosing(wanted: str) -> Callable[[], tuple[str, str]]:
    """The first trial runs while the caller does something else. The function ends what `choose` does."""
    methods = SANDBOX_METHODS if wanted == "auto" else [wanted]
    first = _begin(_TRIALS[methods[0]])

    def finish() -> tuple[str, str]:
        causes: list[str] = []
        for method in methods:
            if not (cause := (_begin(_TRIALS[method]) if causes else first)()):
                return method, ""
            causes.append(f"{method} ({cause})")
        return "none", f"Can't confine a payload with {' or '.join(causes)}"

    return finish


def _begin(trial: Callable[[], object]) -> Callable[[], str]:
    """Runs it in a child. The function waits for that, and returns why it failed, or nothing."""
    reader, writer = os.pipe()
    try:
        child = os.fork()
        if not child:
            _run(trial, writer)
    except OSError as error:
        os.close(reader)
        return partial(explain, error)
    finally:
        os.close(writer)

    def outcome() -> str:
        with open(reader, "rb") as file:
            said = file.read()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child, 0)
        cause = " ".join(said.decode(errors="replace").split())[:_SAID_CHARACTERS]
        return "" if said.endswith(_WORKS) else cause or "it was killed"

    return outcome


def _run(trial: Callable[[], object], output: int) -> None:
    try:
        os.dup2(output, 1)
        os.dup2(output, 2)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_PATIENCE_SECONDS)
        trial()
        os.write(1, _WORKS)
    except Exception as error:
        os.write(2, os.fsencode(explain(error) if isinstance(error, OSError) else repr(error)))
    finally:
        os._exit(0)


def _close_keyrings() -> None:
    from dirac_wms.pilot.host import kernel
    from dirac_wms.pilot.isolation import seccomp

    kernel.drop_privileges()
    seccomp.close_keyrings()


def _try_namespaces() -> None:
    # Nothing can be loaded inside.
    from dirac_wms.pilot.isolation import namespaces, seccomp

    namespaces.enter([(namespaces.PROC, "", "/proc"), (namespaces.DEV, "", "/dev")])
    seccomp.close_keyrings()


def _try_bubblewrap() -> None:
    from dirac_wms.pilot.isolation import bubblewrap, namespaces

    if cause := _begin(_close_keyrings)():
        raise OSError(cause)
    mounts = [(namespaces.READ_ONLY, "/", "/"), (namespaces.PROC, "", "/proc"), (namespaces.DEV, "", "/dev")]
    words = [*bubblewrap.words(mounts), "/bin/sh", "-c", f"printf {_WORKS.decode()}"]
    try:
        os.execv(words[0], words)
    except FileNotFoundError:
        raise OSError("bwrap is not installed") from None


def _try_landlock() -> None:
    from dirac_wms.pilot.isolation import broker, landlock, seccomp

    broker.enter({}, (), landlock.features(), "/")
    seccomp.close_keyrings()
    # Only a broker that may read this process's memory can tell that the file is missing.
    with contextlib.suppress(FileNotFoundError):
        os.chmod("/proc/no-such-file", 0)


_TRIALS = {"namespaces": _try_namespaces, "bubblewrap": _try_bubblewrap, "landlock": _try_landlock}
