import pytest

from dirac_wms.core.errors import Unavailable
from dirac_wms.storage.element import ElementSettings
from dirac_wms.storage.gridftp import GridFtpElement


def element(folder, crashes):
    """Its commands give their answer, and abort as they exit the first so many times."""
    script = f"""#!/bin/sh
        echo '  Size: 7 regular file'; echo >>{folder}/runs
        [ $(/usr/bin/wc -l <{folder}/runs) -gt {crashes} ] || {{ ulimit -c 0; kill -ABRT $$; }}"""
    for name in ("globus-url-copy", "gfal-stat", "gfal-sum", "gfal-rm"):
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    url, environment = "gsiftp://127.0.0.1/x", {"PATH": str(folder)}
    return GridFtpElement(ElementSettings(name="near", type="gridftp", url=url, environment=environment))


def test_a_client_that_crashes_as_it_exits_is_asked_again(tmp_path):
    assert element(tmp_path, crashes=2).size("a") == 7


def test_a_client_that_always_crashes_is_reported(tmp_path):
    with pytest.raises(Unavailable, match="near"):
        element(tmp_path, crashes=99).size("a")
