"""Runs a payload in its image, under Apptainer."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping, Sequence

from dirac_wms.pilot.common.confinement import Confinement
from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.host import gpus
from dirac_wms.pilot.isolation.rules import SYSTEM
from dirac_wms.pilot.payload.workspace import Workspace

_URL = re.compile(r"[a-z][a-z0-9-]*:")


class Apptainer:
    def __init__(self, settings: Confinement, scratch: str) -> None:
        found = shutil.which(settings.apptainer) if settings.apptainer else None
        self.program = os.path.abspath(found) if found else ""
        # Empty but for the node's own system folders, so if it won't run the fault is the node's.
        self.trial_image = f"{scratch}/trial-image"
        self._settings = settings

    def make_trial_image(self) -> None:
        for place in ("/dev", "/etc", "/proc", "/sys", "/tmp", "/var/tmp", *SYSTEM):
            os.makedirs(self.trial_image + place, exist_ok=True)

    def words(
        self, image: str, workspace: Workspace, shared: Sequence[str], has_gpus: bool, base: Mapping[str, str]
    ) -> list[str]:
        """What goes before a command. `base` is the site's environment, with nothing of the job's."""
        settings, work = self._settings, f"{workspace.temporary}/.container"
        source = _locate(image, workspace)
        os.makedirs(work, exist_ok=True)
        named = ["/cvmfs", *settings.bind, *settings.bind_unsearched]
        readable = [workspace.post(), *shared, *filter(os.path.exists, named)]
        if image == self.trial_image:
            readable += filter(os.path.exists, SYSTEM)
        binds = [*workspace.areas, *filter(os.path.exists, [*settings.bind_writable, *workspace.shared])]
        if workspace.short_temporary != workspace.temporary:
            binds.append(f"{workspace.temporary}:{workspace.short_temporary}")
        binds += [f"{path}:{path}:ro" for path in dict.fromkeys(readable)]
        variables = {
            **dict.fromkeys(("APPTAINER_CACHEDIR", "APPTAINER_CONFIGDIR", "APPTAINER_TMPDIR"), work),
            **{name: value for name, value in base.items() if _is_for_apptainer(name)},
            # Its tools for unpacking an image are often beside it.
            "PATH": f"{os.path.dirname(os.path.realpath(self.program))}:{base['PATH']}",
        }
        return [
            *("env", *[f"{name}={value}" for name, value in variables.items()]),
            *(self.program, "--silent", "exec", "--contain", "--no-home", "--pid", "--ipc", "--no-eval"),
            *("--workdir", work, "--pwd", workspace.folder),
            *[word for bind in binds for word in ("--bind", bind)],
            *(gpus.own().container_options if has_gpus else []),
            *([] if os.path.isdir(source) or self._can_mount_files(workspace) else ["--unsquash"]),
            *settings.apptainer_options,
            source,
        ]

    def _can_mount_files(self, workspace: Workspace) -> bool:
        """Otherwise Apptainer fails where it could have unpacked the image, and the job would be blamed."""
        prefix = os.path.dirname(os.path.dirname(os.path.realpath(self.program)))
        is_sandboxed = workspace.own and workspace.uid is None
        is_setuid = os.path.exists(f"{prefix}/libexec/apptainer/bin/starter-suid") and not is_sandboxed
        return is_setuid or os.access("/dev/fuse", os.R_OK | os.W_OK)


def _is_for_apptainer(name: str) -> bool:
    """These go on a command line, where no password may."""
    return name.startswith("APPTAINER_") and "PASSW" not in name


def _locate(image: str, workspace: Workspace) -> str:
    """Never something that could pass for an option."""
    if not _URL.match(image) or os.path.exists(workspace.path(image)):
        return workspace.path(image)
    if image.startswith("instance:"):
        raise Verdict("failed", f"The container {image} is not an image")
    return image
