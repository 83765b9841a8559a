"""Starts and stops a private server and its agent, which live in a child process."""

import fcntl
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dirac_wms.core.errors import Conflict, Unavailable, WmsError
from dirac_wms.wire.privacy import close_to_others

_LOG_LINES_SHOWN = 15


@contextmanager
def private_server(state: Path | None, slots: int) -> Iterator[str]:
    """Yields a login string. With no `state` a temporary folder is used, and removed.

    With `slots` of 0 the agent has every core. The child stops everything when its standard input closes or
    its parent goes, so it cleans up however this process ends.
    """
    with ExitStack() as stack:
        if state is None:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dirac-wms-run-")))
        else:
            folder = state.absolute()
            stack.enter_context(_sole_use(folder))
        log = folder / "run.log"
        # -P keeps a user's own `queue.py` in the current folder from replacing a standard module.
        command = [sys.executable, "-P", "-m", "dirac_wms.cli.private_child", str(folder), str(slots)]
        with log.open("ab") as sink:
            close_to_others(log)
            child = subprocess.Popen(
                [*command, "keep" if state else "remove"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=sink,
                env=_environment(),
                # Ctrl-C must reach only this process, which then stops the others in order.
                start_new_session=True,
            )
        stack.callback(_stop, child)
        assert child.stdout
        greeting = json.loads(child.stdout.readline() or "{}")
        if "error" in greeting:
            raise WmsError(greeting["error"])
        try:
            if "login" not in greeting:
                raise Unavailable("it didn't start")
            yield greeting["login"]
        except Unavailable:
            lines = log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
            raise Unavailable("\n".join(["the private server has stopped", *lines])) from None


def _environment() -> dict[str, str]:
    """The child must find this package also where a notebook has only put it in `sys.path`."""
    root = Path(__file__).parents[2]
    if root.name.endswith("-packages"):
        return dict(os.environ)
    paths = filter(None, (os.environ.get("PYTHONPATH"), str(root)))
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


@contextmanager
def _sole_use(folder: Path) -> Iterator[None]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / "run.lock").open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(
                f"another `dirac-wms run` or local server is using {os.path.relpath(folder)}"
            ) from None
        yield


def _stop(child: subprocess.Popen[bytes]) -> None:
    assert child.stdin and child.stdout
    # A process that was forked meanwhile, as by multiprocessing, keeps the pipe open.
    with suppress(BrokenPipeError):
        os.write(child.stdin.fileno(), b"\n")
    child.stdin.close()
    child.stdout.close()
    # A second Ctrl-C needn't wait: the child finishes by itself.
    with suppress(KeyboardInterrupt):
        child.wait()
