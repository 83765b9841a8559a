"""Builds the pilot's zipapp from the installed package."""

import io
import os
import zipfile
from pathlib import Path

import dirac_wms

# It ignores the account's Python variables and packages, and takes file names as UTF-8.
PYTHON_FLAGS = ("-I", "-S", "-X", "utf8")
BOOTSTRAP = "bootstrap.py"

# Older Pythons must get as far as the message, so this uses none of the newer syntax.
_MAIN = """\
import os
import sys

if sys.version_info < (3, 9):
    sys.exit("The pilot can't start: it needs Python 3.9 or newer, not " + sys.version.split()[0])

# Some modules are loaded late, when an agent may have replaced the file with another release's.
sys.path[0] = "/proc/self/fd/%d" % os.open(sys.path[0], os.O_RDONLY)

from dirac_wms.pilot.main import main

sys.exit(main(sys.argv[1:]))
"""


def zipapp_bytes() -> bytes:
    """The same for the same sources, so that it can be named and cached by its hash."""
    root = Path(dirac_wms.__file__).parent
    sources = {"__main__.py": _MAIN.encode(), "dirac_wms/__init__.py": (root / "__init__.py").read_bytes()}
    for package in ("pilot", "wire"):
        for module in (root / package).rglob("*.py"):
            sources[str(module.relative_to(root.parent))] = module.read_bytes()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, source in sorted(sources.items()):
            archive.writestr(zipfile.ZipInfo(name), source, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def build_zipapp(folder: Path) -> Path:
    """Writes `pilot.pyz` and the bootstrap there. Pilots that run an older one keep it open."""
    bootstrap = Path(dirac_wms.__file__).with_name("pilot").joinpath(BOOTSTRAP).read_bytes()
    for name, data in (("pilot.pyz", zipapp_bytes()), (BOOTSTRAP, bootstrap)):
        (folder / f"{name}.part").write_bytes(data)
        os.replace(folder / f"{name}.part", folder / name)
    return folder / "pilot.pyz"


def pilot_command(python: str, zipapp: Path, settings_file: Path) -> list[str]:
    return [python, *PYTHON_FLAGS, str(zipapp), str(settings_file)]
