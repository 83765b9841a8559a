"""Makes sandboxes, and keeps each for its owner's next job: making one costs as much as fifty short jobs."""

from __future__ import annotations

import contextlib
import itertools
import marshal
import os
import shutil
import time
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from dirac_wms.pilot.common.confinement import Confinement
from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.common.loop import Loop, Timer
from dirac_wms.pilot.host import safe_fs, short_path
from dirac_wms.pilot.host.spawn import Command
from dirac_wms.pilot.isolation import bubblewrap, entry, landlock, methods
from dirac_wms.pilot.isolation.helper import Helpers
from dirac_wms.pilot.isolation.plan import Needs, Plan
from dirac_wms.pilot.isolation.rules import READ
from dirac_wms.pilot.isolation.sandbox import Sandbox
from dirac_wms.pilot.isolation.view import Surveyor, View, survey_arguments
from dirac_wms.wire.messages import Assignment
from dirac_wms.wire.shared import FileSystem

_MOST_IDLE = 64
_TRIES_WITH_LESS = 2


class Maker:
    """Makes sandboxes in `scratch`. `shown` are folders of the pilot's for every payload. For any thread."""

    def __init__(
        self,
        method: str,
        settings: Confinement,
        scratch: str,
        programs: Iterable[str] = (),
        shown: Sequence[str] = (),
        file_systems: Sequence[FileSystem] = (),
    ) -> None:
        self.helpers = Helpers(method, scratch)
        self._method = method
        self._scratch = scratch
        self._shown = shown
        self._links = {link: scratch} if (link := short_path.of(scratch)) else {}
        self._numbers = itertools.count(1)
        self._features = landlock.features()
        arguments = survey_arguments(settings, scratch, programs, file_systems)
        arguments["minds_abstract_sockets"] = landlock.ABSTRACT_SOCKETS not in self._features
        arguments["grants_entries"] = method == "landlock"
        self.surveyor = Surveyor(self._survey, arguments)

    def new(self, key: Hashable = None) -> Sandbox:
        """It has its folders, and no launcher yet."""
        return Sandbox(f"{self._scratch}/sandbox-{next(self._numbers)}", key)

    def open(self, sandbox: Sandbox, has_gpus: bool, writable: Sequence[str]) -> None:
        """Gives it a launcher, unless it has one that is up to date. It blocks, or raises a Verdict."""
        needs = Needs(has_gpus, writable)
        try:
            view = self.surveyor.current()
            if sandbox.view is view and sandbox.needs == needs and sandbox.is_open():
                return
            try:
                self._open(sandbox, view, needs)
            except OSError:
                # Something that it was to show or cover may have changed since the survey.
                self._reopen(sandbox, self.surveyor.current(distrusted=view), needs)
        except OSError as error:
            sandbox.shut()
            raise Verdict("unfit", f"Can't set up the job's sandbox: {entry.explain(error)}") from None

    def open_for_trial(self, sandbox: Sandbox, readable: Sequence[str]) -> None:
        """For a payload of the pilot's own. It blocks, or raises an OSError."""
        self._open(sandbox, self.surveyor.glance(), Needs(readable=readable))

    def _reopen(self, sandbox: Sandbox, view: View, needs: Needs) -> None:
        """A file that never stays as it is must not keep every job off the node."""
        for _ in range(_TRIES_WITH_LESS):
            with contextlib.suppress(OSError):
                return self._open(sandbox, view, needs)
            before, view = view, view.without_changed()
            if view == before:
                break
        return self._open(sandbox, view, needs)

    def _open(self, sandbox: Sandbox, view: View, needs: Needs) -> None:
        readable = [self.helpers.code, *map(os.path.realpath, (*self._shown, *needs.readable))]
        plan = Plan(view, sandbox.root, needs._replace(readable=readable, links=self._links))
        path = f"{sandbox.root}/plan"
        told: dict[str, Any] = {"closes_abstract_sockets": False, "closes_unix_sockets": False}
        # Only bubblewrap goes by names, which another account may have made lead elsewhere.
        doubtful = view.replaceable if self._method == "bubblewrap" else ()
        told["marks"] = {
            each: (inode if each in doubtful else 0, mode)
            for each, (inode, mode) in view.marks.items()
            if plan.rules.get(each) == READ
        }
        words = self.helpers.words(self._method, path)
        if self._method == "landlock":
            shared_memory = plan.stand_in("/dev/shm")
            bells = [bell for folder in self._shown if os.path.exists(bell := f"{folder}/bell")]
            told.update(
                rules=plan.for_landlock(bells),
                files=view.files,
                features=[*self._features, *[landlock.THREAD_NAMES] * needs.has_gpus],
            )
            told.update(shared_memory=shared_memory, temporary=[shared_memory])
        else:
            told["closes_abstract_sockets"] = landlock.ABSTRACT_SOCKETS in self._features
            told["closes_unix_sockets"] = bool(view.abstract_socket)
            told.update(temporary=plan.temporary, command=self.helpers.words(entry.SERVE, path))
            if plan.copies:
                told["copies"] = (plan.copies_folder, plan.copies)
            if self._method == "namespaces":
                told["mounts"] = plan.mounts()
            elif plan.copies:
                told["bubblewrap"] = [*bubblewrap.words(plan.mounts()), *told["command"]]
            else:
                words = [*bubblewrap.words(plan.mounts()), *told["command"]]
        safe_fs.replace_file(sandbox.root, "plan", marshal.dumps(told), 0o600)
        sandbox.reset()
        sandbox.pid, sandbox.line = self.helpers.start(words)
        os.unlink(path)
        sandbox.view, sandbox.needs = view, needs

    def _survey(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Its answer takes the place of its arguments. If it is stuck in a file system, it may never end."""
        name = f"survey-{next(self._numbers)}"
        safe_fs.replace_file(self._scratch, name, marshal.dumps(arguments), 0o600)
        try:
            self.helpers.start(self.helpers.words(entry.SURVEY, f"{self._scratch}/{name}"))[1].close()
            with open(f"{self._scratch}/{name}", "rb") as file:
                return dict(marshal.load(file))
        finally:
            os.unlink(f"{self._scratch}/{name}")


class Pool:
    """An owner has as many sandboxes as jobs that run at once. Use it in the loop's thread."""

    def __init__(self, maker: Maker, loop: Loop, idle_seconds: float) -> None:
        self.maker = maker
        self._loop = loop
        self._idle_seconds = idle_seconds
        self._idle: dict[Sandbox, float] = {}  # since when, the oldest first
        self._timer: Timer | None = None

    def take(self, job: Assignment) -> Sandbox:
        key = (job.get("owner", ""), bool(job.get("gpus")), "places" in job and job["places"]["file_system"])
        for sandbox in reversed(self._idle):
            if sandbox.key == key:
                del self._idle[sandbox]
                return sandbox
        return self.maker.new(key)

    def is_ready(self, sandbox: Sandbox) -> bool:
        """Otherwise it has to be opened."""
        return sandbox.view is self.maker.surveyor.at_hand() and sandbox.is_open()

    def give_back(self, sandbox: Sandbox, logs: Sequence[str] | None) -> None:
        """`logs` are the files that the pilot made in the job's folder, or None if it made more."""
        if not sandbox.view:
            self._remove(sandbox)
        elif logs is not None and sandbox.is_as_new(logs):
            self._keep(sandbox)
        else:
            self._loop.in_background(
                sandbox.renew, lambda _: self._keep(sandbox), lambda _: self._remove(sandbox)
            )

    def _keep(self, sandbox: Sandbox) -> None:
        self._idle[sandbox] = time.monotonic()
        if len(self._idle) > _MOST_IDLE:
            self._remove(next(iter(self._idle)))
        self._timer = self._timer or self._loop.after(self._idle_seconds, self._reap)

    def _reap(self) -> None:
        now, self._timer = time.monotonic(), None
        for sandbox, since in list(self._idle.items()):
            if now < since + self._idle_seconds:
                self._timer = self._loop.after(since + self._idle_seconds - now, self._reap)
                break
            self._remove(sandbox)

    def _remove(self, sandbox: Sandbox) -> None:
        self._idle.pop(sandbox, None)
        sandbox.shut()
        self._loop.in_background(lambda: safe_fs.remove_tree(sandbox.root), lambda _: None, lambda _: None)


def run_confined(
    settings: Confinement,
    scratch: str,
    writable: Sequence[str],
    line: Command,
    folder: str,
    streams: Sequence[int] = (0, 1, 2),
    has_gpus: bool = False,
) -> int:
    """Runs one command in `folder`, and returns its wait status. It raises a Verdict if that can't be done.

    `scratch` is an empty private folder, for the caller to remove. All that lies beside it is covered.
    """
    method, fault = methods.choose(settings.method)
    if fault:
        raise Verdict("unfit", fault)
    maker = Maker(
        method, settings, os.path.realpath(scratch), filter(None, [shutil.which(settings.apptainer)])
    )
    sandbox = maker.new()
    try:
        maker.open(sandbox, has_gpus, writable)
        return sandbox.run(line, folder, streams)
    finally:
        sandbox.shut()
        with contextlib.suppress(ChildProcessError):
            if sandbox.pid:
                os.waitpid(sandbox.pid, 0)
