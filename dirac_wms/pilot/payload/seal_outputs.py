"""Makes what an isolated payload left safe for the pilot to read."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable

from dirac_wms.pilot.host.safe_fs import pinned, unlock
from dirac_wms.wire.sandbox import MAX_DEPTH


def seal(
    top: str, left: str, uid: int, check: Callable[[], object] = lambda: None, keeps_top: bool = False
) -> list[str]:
    """Rebuilds the folder `top` so that nothing in it leads elsewhere. Returns the links that did.

    Checking it in place would not do, since another job of the same account could change it after the
    check. So its files move into new folders of the pilot's, and the old ones end up at `left`.
    `uid` is the payload's. `check` is called often, and may raise to end the work.
    With `keeps_top` only what is in `top` is rebuilt, which is enough if no payload can reach that now.
    """
    if keeps_top:
        os.mkdir(left, 0o700)
        unlock(top)
        for name in os.listdir(top):
            if stat.S_ISDIR(os.lstat(f"{top}/{name}").st_mode):
                unlock(f"{top}/{name}")
            os.rename(f"{top}/{name}", f"{left}/{name}")
    else:
        os.rename(top, left)
    links: list[str] = []
    _move(left, top, uid, links, MAX_DEPTH + 2, check)
    targets = {}
    for link in links:
        check()
        targets[link] = os.path.realpath(link) if os.path.exists(link) else ""
    for link in links:
        os.unlink(link)
    # While there are no links, a path means what it says.
    kept = {link: to for link, to in targets.items() if to.startswith(f"{top}/") and os.path.exists(to)}
    for link, target in kept.items():
        os.symlink(target, link)
    return [link for link, target in targets.items() if target and link not in kept]


def _move(
    source: str, target: str, uid: int, links: list[str], depth: int, check: Callable[[], object]
) -> None:
    os.makedirs(target, 0o700, exist_ok=True)
    with pinned(source) as here:
        unlock(here)
        for name in os.listdir(here):
            check()
            old, new = f"{here}/{name}", f"{target}/{name}"
            # What can't be moved is missed later, by name, if it is an output.
            with contextlib.suppress(PermissionError, FileNotFoundError, NotADirectoryError):
                if len(os.fsencode(new)) >= 4096:
                    continue
                if not stat.S_ISDIR(os.lstat(old).st_mode):
                    _move_file(old, new, uid, links)
                elif depth:
                    _move(old, new, uid, links, depth - 1, check)


def _move_file(old: str, new: str, uid: int, links: list[str]) -> None:
    os.rename(old, new)
    # Only now is it certain what it is.
    status = os.lstat(new)
    if stat.S_ISLNK(status.st_mode):
        links.append(new)
    elif not stat.S_ISREG(status.st_mode) or is_borrowed(status, uid):
        os.rename(new, old)


def is_borrowed(status: os.stat_result, uid: int) -> bool:
    """Whether it may be a hard link to a file that the payload itself can't read."""
    return status.st_uid != uid and status.st_nlink > 1
