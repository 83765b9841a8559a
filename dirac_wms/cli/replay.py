"""Runs an attempt again on this machine, with the pilot's own code for its inputs and its command line."""

import base64
import contextlib
import errno
import hashlib
import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any, TypedDict, cast

from dirac_wms.agents.zipapp import zipapp_bytes
from dirac_wms.client.session import Session
from dirac_wms.core.errors import BadInput, Conflict, NotFound, NotPermitted, Unavailable
from dirac_wms.pilot.common import job_command
from dirac_wms.pilot.common.confinement import Confinement
from dirac_wms.pilot.common.errors import BadCopy, Miss, Verdict
from dirac_wms.pilot.host import gpus as devices
from dirac_wms.pilot.host.guardian import remove_tree
from dirac_wms.pilot.host.scratch import Scratch
from dirac_wms.pilot.isolation import methods
from dirac_wms.pilot.isolation.pool import run_confined
from dirac_wms.pilot.payload import command
from dirac_wms.pilot.payload.command import Command
from dirac_wms.pilot.payload.container import Apptainer
from dirac_wms.pilot.payload.mailbox import mailbox_path
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.pilot.staging.copy_commands import Copier
from dirac_wms.pilot.staging.input_sandbox import InputCache
from dirac_wms.pilot.staging.job_data import JobData
from dirac_wms.pilot.staging.server_files import ServerFiles
from dirac_wms.wire.globs import find
from dirac_wms.wire.messages import Assignment
from dirac_wms.wire.sandbox import UNLIMITED

_DATA_ROUTE = "/api/v1/data?"


class Comparison(TypedDict):
    Name: str
    Recorded: str
    Now: str | None  # none if the file wasn't made


class _Process:
    """A copy command or the payload. It leads a process group, which goes with it."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def start(self, line: Command, folder: str, streams: tuple[int, int, int]) -> None:
        self._child = subprocess.Popen(
            line.arguments,
            executable=line.program,
            env=line.environment,
            cwd=folder,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            start_new_session=True,
        )

    def wait(self, seconds: float | None) -> int | None:
        assert self._child
        try:
            code = self._child.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        return 128 - code if code < 0 else code

    def finish(self) -> None:
        if self._child:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()


class _ConfinedProcess:
    """The payload of another owner. Its sandbox ends with this program."""

    def __init__(self, settings: Confinement, workspace: Workspace, has_gpus: bool) -> None:
        self._settings = settings
        self._writable = [*workspace.areas, workspace.post()]
        self._has_gpus = has_gpus
        self._status: Future[int] = Future()
        self._scratch = tempfile.TemporaryDirectory(prefix="dirac-wms-replay-")

    def start(self, line: Command, folder: str, streams: tuple[int, int, int]) -> None:
        def run() -> None:
            try:
                os.mkdir(own := f"{self._scratch.name}/own", 0o700)
                status = run_confined(
                    self._settings, own, self._writable, line, folder, streams, self._has_gpus
                )
                self._status.set_result(status)
            except Exception as error:
                self._status.set_exception(error)

        threading.Thread(target=run, daemon=True).start()

    def wait(self, seconds: float) -> int | None:
        try:
            code = os.waitstatus_to_exitcode(self._status.result(seconds))
        except TimeoutError:
            return None
        except Verdict as verdict:
            raise BadInput(verdict.message) from None
        return 128 - code if code < 0 else code

    def finish(self) -> None:
        self._scratch.cleanup()


def confinement_for(owner: str, private: Sequence[str]) -> Confinement:
    """For a job of another owner. It is refused on a machine that can't confine it."""
    method, fault = methods.choose("auto")
    if fault:
        raise NotPermitted(f"{fault}, and the job is {owner}'s. With --trust it runs with all your rights")
    return Confinement(method=method, hide=private)


class _UserCourier:
    """Gives the pilot's staging code what ServerFiles would, with the user's token and no lease."""

    def __init__(self, session: Session, plan: Mapping[str, Any]) -> None:
        self._session = session
        self._plan = plan
        self._sizes = {
            p["address"]: item["size"]
            for item in plan["Inputs"]
            for p in item.get("places", ())
            if "size" in item
        }

    def call(self, route: str, params: Mapping[str, object]) -> Any:
        return {"items": self._plan["Inputs"], "next": 0}

    def download(self, sha256: str, file: IO[bytes]) -> None:
        self._job_bytes(self._plan["Assignment"]["job"], sha256, file)

    def get(self, address: str, sink: IO[bytes]) -> None:
        if address.startswith(_DATA_ROUTE):
            with self._session.connection_for(self._sizes[address]) as connection:
                connection.download(address, sink)
            return
        job_id, _, sha256 = address.partition("/")
        try:
            self._job_bytes(int(job_id), sha256, sink)
        except NotFound:
            raise BadCopy("it is not there") from None
        except Unavailable as error:
            raise Miss(error.message) from None

    def check(self) -> None:
        """Nothing cancels it but a signal."""

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)

    @contextlib.contextmanager
    def holding(self, lock: object) -> Iterator[None]:
        yield

    def _job_bytes(self, job_id: int, sha256: str, sink: IO[bytes]) -> None:
        offset = 0
        while part := base64.b64decode(
            self._session.call("getJobBytes", id=job_id, sha256=sha256, offset=offset)
        ):
            sink.write(part)
            offset += len(part)


class Replay:
    """`plan` is what the operation `getReplay` gave. Without `confinement` it has the user's rights."""

    def __init__(
        self, plan: Mapping[str, Any], parent_folder: str, confinement: Confinement | None = None
    ) -> None:
        self._plan = plan
        self._confinement = confinement
        self._job: Assignment = plan["Assignment"]
        self._workspace = Workspace(Scratch(os.path.abspath(parent_folder)), self._job)
        self.folder = self._workspace.folder

    def prepare(self, session: Session) -> Command:
        """Fetches the inputs into a new folder, which is removed again if one can't be had."""
        workspace = self._workspace
        for folder in (workspace.folder, workspace.temporary):
            if os.path.lexists(folder):
                raise Conflict(f"{folder} exists already: remove it, or give another folder with -D")
        os.makedirs(os.path.dirname(workspace.folder), exist_ok=True)
        workspace.create()
        try:
            return self._command(self._fetch(cast(ServerFiles, _UserCourier(session, self._plan))))
        except BaseException as error:
            remove_tree(workspace.folder)
            remove_tree(workspace.temporary)
            if isinstance(error, Verdict):
                raise Conflict(error.message) from None
            raise

    def _command(self, job_data: JobData) -> Command:
        job, wanted = self._job, self._job.get("gpus", 0)
        gpus = devices.own().names(wanted)
        base, image = command.base_environment(os.environ, self._plan["Site"]), job.get("container")
        if self._confinement:
            base["HOME"] = self._workspace.temporary
        line = job_data.command_line(base, gpus, look_up=not image)
        # Nobody reads its mailbox here, but a script that calls it must not fail.
        programs = job_command.install(f"{self._workspace.temporary}/.programs")
        line.environment[job_command.MAILBOX] = mailbox_path(self._workspace)
        if not image or job_data.is_own_merge or line.environment["PATH"] != base["PATH"]:
            line.environment["PATH"] = f"{programs}:{line.environment['PATH']}"
        if not image:
            return line
        apptainer = Apptainer(Confinement(), self._workspace.temporary)
        if not apptainer.program:
            raise BadInput(f"the job runs in the container {image}, and there is no apptainer on PATH")
        words = apptainer.words(image, self._workspace, [], bool(gpus), {**os.environ, **base})
        if job_data.is_own_merge:
            job_data.run_recipe_after(shlex.join(words))
            return line
        # The job's variables are set inside, where they overrule the image's.
        own = (f"{name}={value}" for name, value in line.environment.items() if base.get(name) != value)
        script = f'export PATH={shlex.quote(programs)}:"$PATH" {shlex.join(own)}; exec "$@"'
        inside = [command.SHELL, "-c", script, "sh", line.program]
        return Command("/usr/bin/env", [*words, *inside, *line.arguments[1:]], base)

    def _fetch(self, server_files: ServerFiles) -> JobData:
        workspace = self._workspace
        cache_folder = f"{workspace.temporary}/.archives"
        cache = InputCache(cache_folder, 0)
        for entry in self._job.get("inputs", ()):
            cache.stage(entry, workspace.folder, server_files, UNLIMITED)
        remove_tree(cache_folder)
        job_data = JobData(self._job, workspace, Copier(_Process, {}), zipapp_bytes())
        job_data.load(server_files)
        workspace.note_inputs()
        return job_data

    def shell_line(self, line: Command) -> str:
        """For running it by hand, or under a debugger."""
        variables = (f"{name}={value}" for name, value in line.environment.items())
        words = shlex.join(["env", "-i", *variables, line.program, *line.arguments[1:]])
        return (
            f"cd {shlex.quote(self.folder)} && {words} < {shlex.quote(self._job.get('stdin') or os.devnull)}"
        )

    def run(self, line: Command, echo: Callable[[bytes], object]) -> int:
        """The logs go to their files, as on a worker, and to `echo` as they grow."""
        workspace, stdin = self._workspace, self._job.get("stdin", "")
        process: _Process | _ConfinedProcess = _Process()
        if self._confinement:
            process = _ConfinedProcess(self._confinement, workspace, bool(self._job.get("gpus")))
            if stdin:
                # It may name any file, so it is opened with the payload's own rights.
                words = ["sh", "-c", 'exec "$@" < "$0"', stdin, line.program, *line.arguments[1:]]
                line, stdin = Command(command.SHELL, words, line.environment), ""
        try:
            streams = (workspace.open_input(stdin), *workspace.open_logs())
        except Verdict as verdict:
            raise BadInput(verdict.message) from None
        offsets = dict.fromkeys(workspace.logs.values(), 0)
        try:
            try:
                process.start(line, self.folder, streams)
            except OSError as error:
                if error.errno != errno.ENOEXEC or not (script := command.as_script(line)):
                    raise BadInput(f"{self._job['executable']} can't be run here: {error.strerror}") from None
                process.start(script, self.folder, streams)
            while True:
                code = process.wait(0.1)
                for log in workspace.logs.values():
                    while data := os.pread(log, 1 << 16, offsets[log]):
                        offsets[log] += len(data)
                        echo(data)
                if code is not None:
                    return code
        finally:
            process.finish()
            os.close(streams[0])
            workspace.settle_logs()

    def compare(self) -> list[Comparison]:
        """The standard output and the catalogue files, against what the attempt gave."""
        stdout, found = self._workspace.log_names["stdout"], []
        if recorded := self._plan["StdoutSHA256"]:
            log = Path(self._workspace.final_path(stdout))
            found.append(Comparison(Name=stdout, Recorded=recorded, Now=_checksum([log])))
        here = Path(self.folder)
        entries = ("" if e.lower().startswith("lfn:") else e for e in self._job.get("output_data", ()))
        folders = [
            here,
            *(
                Path(path).parent
                for entry in entries
                if entry and Workspace.holds(entry)
                for path in find(entry, self.folder)
            ),
        ]
        for file in self._plan["Made"]:
            paths = [folder / os.path.basename(file["Name"]) for folder in dict.fromkeys(folders[::-1])]
            found.append(Comparison(Name=file["Name"], Recorded=file["SHA256"], Now=_checksum(paths)))
        return found


def _checksum(paths: list[Path]) -> str | None:
    """Of the first that is a file."""
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return None
