"""The program that the XRootD driver runs: `ACTION URL [SIZE]`, with content on standard input or output.

XRootD's library reads its credentials from the environment once, so each call gets a process of its own.
"""

import os
import sys
from typing import Any

from XRootD import client
from XRootD.client.flags import AccessMode, OpenFlags, QueryCode, StatInfoFlags

# The exit code that says that the file is not there. Python itself uses 1 and 2.
ABSENT = 3
_CHUNK_BYTES = 4 << 20
# The protocol's kXR_NotFound, kXR_NotFile and kXR_isDirectory.
_NO_SUCH_FILE = (3011, 3015, 3016)
# What xrdcp gives a new file, so that pilots can read ours as they read each other's.
_MODE = AccessMode.UR | AccessMode.UW | AccessMode.GR | AccessMode.OR


def _checked(reply: tuple[Any, Any]) -> Any:
    status, result = reply
    if not status.ok:
        print(status.message, file=sys.stderr)
        # A path that leads through a file has no code of its own.
        is_absent = status.errno in _NO_SUCH_FILE or status.message.rstrip().endswith("; not a directory")
        sys.exit(ABSENT if is_absent else 1)
    return result


def _read(url: str) -> None:
    file = client.File()
    _checked(file.open(url, OpenFlags.READ))
    offset = 0
    # With PYTHONUNBUFFERED, `sys.stdout` drops the rest of a write that a pause of the process cuts short.
    with open(sys.stdout.fileno(), "wb", closefd=False) as output:
        while chunk := _checked(file.read(offset, _CHUNK_BYTES)):
            output.write(chunk)
            offset += len(chunk)
    _checked(file.close())


def _write(url: str, size: int) -> None:
    file = client.File()
    # With POSC the server drops a file that was never closed.
    _checked(file.open(url, OpenFlags.DELETE | OpenFlags.MAKEPATH | OpenFlags.POSC, _MODE))
    offset = 0
    while chunk := sys.stdin.buffer.read(_CHUNK_BYTES):
        _checked(file.write(chunk, offset))
        offset += len(chunk)
    if offset != size:
        # Leaving in the ordinary way would close the file, and so keep it.
        print(f"got {offset} of {size} bytes", file=sys.stderr, flush=True)
        os._exit(1)
    _checked(file.sync())
    _checked(file.close())


def _look_up(url: str, action: str) -> None:
    scheme, host, path = url.split("//", 2)
    server = client.FileSystem(f"{scheme}//{host}")
    status = _checked(server.stat(f"/{path}"))
    if status.flags & StatInfoFlags.IS_DIR:
        sys.exit(ABSENT)
    if action == "delete":
        _checked(server.rm(f"/{path}"))
        return
    print(status.size)
    if action == "checksum":
        # A server needn't have checksums.
        outcome, answer = server.query(QueryCode.CHECKSUM, f"/{path}?cks.type=adler32")
        print(answer.strip(b"\0").decode(errors="replace") if outcome.ok else "")


def main(action: str, url: str, size: str = "0") -> None:
    if action == "read":
        _read(url)
    elif action == "write":
        _write(url, int(size))
    else:
        _look_up(url, action)


if __name__ == "__main__":
    main(*sys.argv[1:])
