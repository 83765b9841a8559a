"""Finds the command, runs it, and turns whatever ends it into an exit code."""

import contextlib
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence

from dirac_wms import __version__
from dirac_wms.cli.command_line import CommandLine
from dirac_wms.cli.command_table import find_command, overview
from dirac_wms.cli.display.text import complain
from dirac_wms.cli.exit_codes import OK, REFUSED, UNREACHABLE, after_signal
from dirac_wms.core.errors import TimedOut, Unavailable, WmsError
from dirac_wms.wire.errors import WireError


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(20_000)  # or collections take a sixth of the time that a server needs to start
    _prepare_streams()
    try:
        try:
            with _unwinding_on_signals():
                return _dispatch(list(sys.argv[1:] if argv is None else argv))
        finally:
            sys.stdout.flush()
    except (Unavailable, TimedOut) as error:
        complain(error.message)
        return UNREACHABLE
    except (WmsError, WireError) as error:
        complain(str(error))
        return REFUSED
    except KeyboardInterrupt:
        complain("interrupted")
        return after_signal(signal.SIGINT)
    except BrokenPipeError:
        _drop_unwritten_output()
        return after_signal(signal.SIGPIPE)
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
        _drop_unwritten_output()
        return REFUSED


def _prepare_streams() -> None:
    """A closed stream acts as /dev/null, and a character that the locale lacks is shown as its escape."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115 - it stays open until the exit
    given = sys.__stdout__
    if given and given is sys.stdout and isinstance(given.buffer, io.RawIOBase):
        # With PYTHONUNBUFFERED, Python drops the rest of a write that Ctrl-Z cuts short.
        by_line = open(given.fileno(), "w", buffering=1, encoding=given.encoding, closefd=False)  # noqa: SIM115
        sys.stdout = sys.__stdout__ = by_line  # type: ignore[misc]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextlib.contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """TERM and HUP clean up as Ctrl-C does: no half-written folder stays, and the cursor comes back."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda number, _: sys.exit(after_signal(number)))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _dispatch(words: list[str]) -> int:
    if not words:
        print(overview(), file=sys.stderr)
        return REFUSED
    if words[0] in ("--version", "-V"):
        print(f"dirac-wms {__version__}")
        return OK
    asks_help = words[0] in ("help", "-h", "--help")
    if asks_help and len(words) == 1:
        print(overview())
        return OK
    if asks_help:
        words = [*words[1:], "--help"]
    if words[1:] in (["-h"], ["--help"]) and (family := overview(family=words[0])):
        print(family)
        return OK
    command, arguments = find_command(words)
    module = importlib.import_module(f"dirac_wms.cli.commands.{command.module}")
    code: int = getattr(module, command.function)(CommandLine(command, arguments))
    return code


def _drop_unwritten_output() -> None:
    """Otherwise the interpreter tries the failed write again as it exits, and reports that."""
    with contextlib.suppress(OSError):
        if sys.stdout is sys.__stdout__:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
