"""Puts an account, a sandbox, a container and wrappers around a payload's command."""

from __future__ import annotations

import itertools
import os
import pwd
import re
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from dirac_wms.pilot.common.confinement import Confinement
from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.host import run_helper, sudo
from dirac_wms.pilot.host.filters import NAMESPACE_INIT, NOTE
from dirac_wms.pilot.host.guardian import clear
from dirac_wms.pilot.host.process_access import ProcessAccess
from dirac_wms.pilot.host.procfs import MARKER
from dirac_wms.pilot.host.scratch import Scratch
from dirac_wms.pilot.host.spawn import DEFAULT_PATH, SHELL, Command
from dirac_wms.pilot.payload import wrapper_scripts
from dirac_wms.pilot.payload.container import Apptainer
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.pilot.payload.wrapper_scripts import WrapperProgress
from dirac_wms.wire.messages import Assignment
from dirac_wms.wire.shared import WOULD_REPEAT, Places

if TYPE_CHECKING:
    from dirac_wms.pilot.isolation.pool import Maker

_SAID_CHARACTERS = 300
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Setting(NamedTuple):
    """What the node gives a payload."""

    environment: Mapping[str, str]  # with nothing of the job's
    wrappers: Sequence[str] = ()
    folders: Sequence[str] = ()


class Launch(NamedTuple):
    command: Command
    stdin: int  # for the caller to close
    progress: WrapperProgress
    access: ProcessAccess


class Wrapping:
    def __init__(self, settings: Confinement, scratch: str, maker: Callable[[], Maker | None]) -> None:
        self._settings = settings
        self._maker = maker
        self._scratch = scratch
        self._apptainer = Apptainer(settings, scratch)
        self._trials = itertools.count(1)
        self._opened: set[str] = set()

    def assign(self, job: Assignment, workspace: Workspace) -> None:
        """Settles the payload's account, before anything is staged."""
        method = self._settings.method if workspace.own else ""
        if method not in ("", "sudo") and not workspace.sandbox:
            raise Verdict("unfit", "The job must be isolated, and this pilot has no way to do that")
        if job.get("container") and not self._apptainer.program:
            raise Verdict("unfit", "The job has a container, and this node has no Apptainer")
        if method == "sudo":
            workspace.uid = self._uid_of(job.get("owner", ""))
            try:
                sudo.admit(workspace.root, workspace.uid)
            except OSError as error:
                raise Verdict("unfit", f"Can't switch to the job's account: {error.strerror}") from None

    def hand_over(self, workspace: Workspace) -> None:
        """Once the inputs are in. It blocks."""
        if workspace.uid is not None:
            sudo.open_up(workspace.own, 7)

    def environment(self, base: Mapping[str, str], workspace: Workspace, in_image: bool) -> dict[str, str]:
        """`base`, without what makes no sense where the payload runs."""
        changed = dict(base)
        if workspace.uid is not None:
            changed["HOME"] = pwd.getpwuid(workspace.uid).pw_dir
        if in_image or (workspace.own and (workspace.uid is None or not os.path.isdir(changed["HOME"]))):
            changed["HOME"] = workspace.temporary
        if in_image:
            changed["PATH"] = wrapper_scripts.IMAGE_PATH
        return changed

    def container_words(self, job: Assignment, workspace: Workspace, setting: Setting) -> list[str]:
        gpus = bool(job.get("gpus"))
        return self._apptainer.words(job["container"], workspace, setting.folders, gpus, setting.environment)

    def launch(
        self, job: Assignment, workspace: Workspace, line: Command, setting: Setting, in_image: bool
    ) -> Launch:
        """The logs must be open. No variable of the job's reaches a program that runs outside its bounds."""
        steps = WrapperProgress(workspace)
        try:
            script = steps.write(line, job, setting.wrappers, in_image)
            if in_image:
                base = setting.environment
                proxies = {name: base[name] for name in base if name.lower().endswith("_proxy")}
                # `contain` adds a shell and the script.
                init = [SHELL, "-c", NAMESPACE_INIT, f"{workspace.temporary}/{NOTE}"]
                script = steps.contain(
                    script, [*self.container_words(job, workspace, setting), *init], proxies
                )
            if workspace.uid is None:
                words, access, stdin = [SHELL, script], ProcessAccess(), os.open(os.devnull, os.O_RDONLY)
            else:
                words = self._switch_account(workspace, workspace.uid, setting.folders, script, steps)
                line_in = access = sudo.SudoAccess(workspace.uid)
                stdin, workspace.write_as_payload = line_in.far_end, line_in.write
        except Exception:
            steps.close()
            raise
        outside = {"PATH": DEFAULT_PATH, MARKER: workspace.folder}
        return Launch(Command(words[0], words, outside), stdin, steps, access)

    def failure(self, job: Assignment, workspace: Workspace, step: str) -> Verdict:
        """Why a payload got no further than that step. It may block."""
        said = self._last_words(workspace)
        if step == wrapper_scripts.CONTAINER:
            if cause := self.trial(job.get("owner", ""), isolate=bool(workspace.own), contain=True):
                return Verdict("unfit", f"Apptainer doesn't work on this node: {cause}")
            return Verdict("failed", f"The container {job['container']} can't be run{said}")
        if step == wrapper_scripts.FILES:
            if cause := self.trial(job.get("owner", ""), isolate=True, contain=False):
                return Verdict("unfit", cause)
            return Verdict("lost", "The job's inputs can't be handed over to its account")
        if step == wrapper_scripts.WRAPPERS:
            return Verdict("lost", f"A wrapper script ended before the payload began{said}")
        if (places := job.get("places")) and (cause := _misplaced(places, job["executable"], step)):
            return Verdict("failed", cause)
        if step == wrapper_scripts.INPUT:
            return Verdict("failed", f"StdInput {job.get('stdin')} can't be read")
        if step == wrapper_scripts.PROGRAM:
            return Verdict("failed", f"No such executable: {job['executable'] or sys.executable}")
        if step:
            return Verdict("failed", f"The job's environment can't be set up{said}")
        return self.unfit(workspace, said)

    def overdue(self, step: str, seconds: float) -> Verdict:
        message = f"The account, sandbox, container and wrappers were not ready after {seconds:g} s"
        return Verdict("lost" if step else "unfit", message)

    def unfit(self, workspace: Workspace, cause: str) -> Verdict:
        doing = "switch to the job's account" if workspace.uid is not None else "set up the job's sandbox"
        return Verdict("unfit", f"Can't {doing if workspace.own else 'start a shell'}{cause}")

    def trial(self, owner: str, isolate: bool, contain: bool) -> str:
        """Runs a payload that can't be at fault, and returns why it didn't start, if it didn't. It blocks."""
        job: Assignment = {
            "job": 0,
            "attempt": next(self._trials),
            "key": "",
            "executable": SHELL,
            "cores": 1,
        }
        job.update({"owner": owner, "isolate": isolate})
        if contain:
            job["container"] = self._apptainer.trial_image
        workspace = Workspace(Scratch(self._scratch), job)
        try:
            step = self._try(job, workspace, contain)
            if contain and step == wrapper_scripts.CONTAINER:
                return self._last_words(workspace)[2:] or "it failed"
            return (
                ""
                if step == wrapper_scripts.STARTED
                else self.unfit(workspace, self._last_words(workspace)).message
            )
        except OSError as error:
            return self.unfit(workspace, f": {error}").message
        except Verdict as verdict:
            return verdict.message
        finally:
            workspace.vacate()
            if workspace.sandbox:
                workspace.sandbox.shut()
            for folder in (workspace.root, workspace.temporary, f"{workspace.root}.post"):
                clear(folder)

    def _try(self, job: Assignment, workspace: Workspace, contain: bool) -> str:
        setting = Setting({"PATH": os.environ.get("PATH", DEFAULT_PATH)})
        if contain:
            self._apptainer.make_trial_image()
            setting = setting._replace(folders=[job["container"]])
        if workspace.own and (maker := self._maker()):
            workspace.move_into(sandbox := maker.new())
            maker.open_for_trial(sandbox, setting.folders)
        else:
            workspace.create()
        self.assign(job, workspace)
        self.hand_over(workspace)
        stdout, stderr = workspace.open_logs()
        launch = self.launch(job, workspace, Command(SHELL, ["sh", "-c", ":"], {}), setting, contain)
        words, outside = launch.command.arguments, launch.command.environment
        try:
            if workspace.sandbox:
                workspace.sandbox.run(launch.command, "/", (stdout, stderr), run_helper.PATIENCE_SECONDS)
            elif not run_helper.run(words, outside, (launch.stdin, stdout, stderr)):
                raise TimeoutError("it hangs")
        finally:
            os.close(launch.stdin)
            launch.access.close()
            launch.progress.close()
        return launch.progress.step

    def _switch_account(
        self, workspace: Workspace, uid: int, shared: Sequence[str], script: str, steps: WrapperProgress
    ) -> list[str]:
        # What has been made since the hand-over. Once a payload has run, any name here may be a link.
        if not workspace.is_reused:
            sudo.open_up(workspace.temporary, 7)
        logs = [path for path in workspace.log_paths.values() if path.startswith(f"{workspace.folder}/")]
        for path in () if workspace.is_reused else logs:
            os.chmod(path, 0o666)
            while (path := os.path.dirname(path)) != workspace.folder:
                os.chmod(path, 0o777)
        for stream in workspace.open_logs():
            # Or the account could not open /dev/stderr.
            os.chmod(stream, 0o666)
        for folder in set(shared) - self._opened:
            self._open_to_all(folder)
        arguments = (workspace.own, script, steps.fifo, wrapper_scripts.FILES, *logs)
        return sudo.helper_command(uid, self._zipapp, *arguments)

    def _uid_of(self, owner: str) -> int:
        account = self._settings.accounts.get(owner)
        if account is None:
            raise Verdict("unfit", f"The site has no account for {owner}")
        try:
            uid = pwd.getpwnam(account).pw_uid
        except KeyError:
            raise Verdict("unfit", f"This node has no account {account}") from None
        if uid in (0, os.geteuid()):
            raise Verdict(
                "unfit", f"The account {account} is root or the pilot's own, so it isolates nothing"
            )
        return uid

    @cached_property
    def _zipapp(self) -> str:
        """A copy that other accounts can reach. They may pass through scratch, but not list it."""
        path = shutil.copyfile(sys.argv[0], f"{self._scratch}/keeper.pyz")
        os.chmod(path, 0o644)
        os.chmod(self._scratch, 0o711)
        return path

    def _open_to_all(self, folder: str) -> None:
        """What lies outside scratch is not the pilot's to change."""
        self._opened.add(folder)
        if folder.startswith(f"{self._scratch}/"):
            sudo.open_up(folder, 5)
            while (folder := os.path.dirname(folder)) != self._scratch:
                os.chmod(folder, os.stat(folder).st_mode | 0o011)

    def _last_words(self, workspace: Workspace) -> str:
        """The last line of standard error after a colon, without what differs between attempts."""
        log = workspace.logs.get("stderr", workspace.logs["stdout"])
        tail = os.pread(log, 4096, max(0, os.fstat(log).st_size - 4096)).decode(errors="replace")
        line = " ".join(_COLOURS.sub("", tail).strip().rpartition("\n")[2].split())
        line = line.replace(f"{workspace.folder}/", "").replace(workspace.root, "...")
        return f": {line.replace(self._scratch, '...')[:_SAID_CHARACTERS]}" if line else ""


def _misplaced(places: Places, executable: str, step: str) -> str:
    """Why a payload that works in place got no further than that step, if its paths are the cause."""
    return {
        wrapper_scripts.FOLDER: f"WorkingDirectory {places['folder']} can't be entered",
        wrapper_scripts.INPUT: places["stdin"] and f"StdInputPath {places['stdin']} can't be read",
        wrapper_scripts.PROGRAM: f"No such executable: {executable} is missing, or may not be executed",
        wrapper_scripts.REPEAT: (
            f"{WOULD_REPEAT} in a StdOutputPath that other jobs may share. Take any that are left out of "
            f"{places['stdout']} and `reschedule`, which will then append, or put %j in the path"
        ),
        wrapper_scripts.OUTPUT: f"StdOutputPath {places['stdout']} can't be written",
        wrapper_scripts.ERROR: f"StdErrorPath {places['stderr']} can't be written",
    }.get(step, "")
