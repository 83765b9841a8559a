"""The certificate authorities that an element trusts, as one text that pilots can be sent."""

import re
import ssl
from pathlib import Path

from dirac_wms.storage.element import ElementSettings

GRID_FOLDER = Path("/etc/grid-security/certificates")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def read_authorities(settings: ElementSettings) -> str:
    """Those of `ca_file` and `ca_folder`, or else the grid's and the system's. It holds no key.

    Raises OSError, or ValueError if there are none.
    """
    files = [Path(settings.ca_file)] if settings.ca_file else []
    folders = [Path(settings.ca_folder)] if settings.ca_folder else []
    if not (files or folders):
        system = ssl.get_default_verify_paths()
        files = [Path(system.cafile)] if system.cafile else []
        folders = [
            Path(folder) for folder in (GRID_FOLDER, system.capath) if folder and Path(folder).is_dir()
        ]
    where = " or ".join(map(str, files + folders or [GRID_FOLDER]))
    for folder in folders:
        files += (path for path in folder.iterdir() if re.fullmatch(r"\.(\d+|pem|crt)", path.suffix))
    texts = (
        file.read_text(errors="replace") for file in files if file.parent not in folders or file.is_file()
    )
    if not (found := {each for text in texts for each in _CERTIFICATE.findall(text)}):
        raise ValueError(f"there is no CA certificate in {where}")
    return "\n".join(sorted(found))
