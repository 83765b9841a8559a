"""Has bubblewrap make the sandbox, for nodes where only that program may make namespaces."""

from __future__ import annotations

import shutil
from collections.abc import Sequence

from dirac_wms.pilot.isolation.namespaces import DEV, TMPFS, Mount


def words(mounts: Sequence[Mount]) -> list[str]:
    """What goes before the command that is to be process 1 of the sandbox."""
    made = [word for what, source, place in mounts for word in (f"--{what}", source, place) if word]
    covers = [place for what, _, place in mounts if what in (TMPFS, DEV) and place != "/dev/shm"]
    return [
        shutil.which("bwrap") or "/usr/bin/bwrap",
        *("--unshare-pid", "--unshare-ipc", "--as-pid-1", "--new-session", "--die-with-parent"),
        *("--cap-drop", "ALL"),
        *made,
        *[word for place in (*covers, "/") for word in ("--remount-ro", place)],
        *("--chdir", "/"),
    ]
