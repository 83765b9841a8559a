"""Real HAProxy and nginx on loopback, with the example configurations in services/."""

import contextlib
import socket
import subprocess

from tests.support.cluster import until
from tests.support.needs import ROOT, free_port, program
from tests.wire.servers import Certificate

HOW = "scripts/install-proxies"
_NGINX = """
daemon off;
master_process off;
pid {folder}/nginx.pid;
events {{}}
http {{
    access_log off;
    {temporary}
    include {folder}/nginx.conf;
}}
"""


@contextlib.contextmanager
def reverse_proxy(kind, top, ports, more_changes=None):
    """Yields its URL and its certificate's fingerprint. Only the example's addresses and files change.

    The two servers' certificate is in `top`/shared.
    """
    folder, port = top / kind, free_port()
    folder.mkdir()
    certificate = Certificate(folder / "proxy.pem")
    first, second = ports
    changes = {
        "wms1.example.org:8642": f"127.0.0.1:{first}",
        "wms2.example.org:8642": f"127.0.0.1:{second}",
        "/etc/dirac-wms/": f"{folder}/",
        "/shared/dirac-wms/": f"{top}/shared/",
        **(more_changes or {}),
    }
    words = {"haproxy": _haproxy, "nginx": _nginx}[kind](folder, port, changes)
    with (folder / "proxy.log").open("wb") as log:
        process = subprocess.Popen([program(kind, HOW), *words], stdout=log, stderr=log)
    try:
        until(lambda: process.poll() is not None or _listens(port), f"{kind} to listen")
        assert process.poll() is None, (folder / "proxy.log").read_text()
        yield f"https://127.0.0.1:{port}", certificate.fingerprint
    finally:
        process.kill()
        process.wait()


def _haproxy(folder, port, changes):
    return ["-db", "-f", _adapt("haproxy.cfg", folder, changes | {"bind :443": f"bind 127.0.0.1:{port}"})]


def _nginx(folder, port, changes):
    _adapt("nginx.conf", folder, changes | {"listen 443": f"listen 127.0.0.1:{port}"})
    uses = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = " ".join(f"{use}_temp_path {folder}/{use};" for use in uses)
    (folder / "main.conf").write_text(_NGINX.format(folder=folder, temporary=temporary))
    return ["-e", "stderr", "-c", folder / "main.conf"]


def _adapt(name, folder, changes):
    text = (ROOT / "services" / name).read_text()
    for example, ours in changes.items():
        assert example in text
        text = text.replace(example, ours)
    (folder / name).write_text(text)
    return folder / name


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
