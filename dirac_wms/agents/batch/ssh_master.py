"""The folder for a shared SSH connection's socket, which goes with the agent even if that is killed."""

import contextlib
import os
import subprocess
import tempfile

# Its input ends when the agent closes it or dies. A service manager may then send TERM to all that is left.
_JANITOR = """\
trap '' HUP INT TERM
read -r nothing
timeout 2 ssh -F /dev/null -S "$1/s" -O exit shared
rm -rf "$1"
"""
_CLOSE_SECONDS = 3


class SshMaster:
    """Making one may raise OSError."""

    def __init__(self) -> None:
        # A socket's path is limited to about 100 bytes, which TMPDIR may exceed.
        folder = tempfile.mkdtemp(prefix="dirac-wms-ssh-", dir="/tmp")
        self.socket = f"{folder}/s"
        try:
            self._janitor = subprocess.Popen(
                ["/bin/sh", "-c", _JANITOR, "sh", folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"PATH": os.environ.get("PATH", os.defpath)},
                start_new_session=True,
            )
        except OSError:
            os.rmdir(folder)
            raise

    def close(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._janitor.communicate(timeout=_CLOSE_SECONDS)
