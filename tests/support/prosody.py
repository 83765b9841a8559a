"""A real Prosody on a free loopback port, with no federation, and people who chat through it."""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

from dirac_wms.server.tls import own_identity
from tests.support.cluster import PATIENCE_SECONDS, until
from tests.support.needs import free_port, missing, program

try:
    import slixmpp
except ImportError:
    slixmpp = None

_SETTINGS = """\
data_path = "{folder}/data"
certificates = "{folder}"
log = {{ info = "{folder}/prosody.log" }}
interfaces = {{ "127.0.0.1" }}
c2s_ports = {{ {port} }}
c2s_require_encryption = {tls}
allow_unencrypted_plain_auth = true
modules_disabled = {{ "s2s", "s2s_auth_certs" }}
modules_enabled = {{ "roster", "saslauth", "ping", {tls_module} }}
authentication = "internal_plain"
ssl = {{ certificate = "{folder}/tls.crt", key = "{folder}/tls.key" }}
VirtualHost "localhost"
"""


def password(name):
    return f"{name}-secret-word"


class Prosody:
    """Each name has the account NAME@localhost."""

    def __init__(self, *names, tls=True):
        self._program = program("prosody", "run scripts/install-prosody")
        if not slixmpp:
            missing("slixmpp", "pip install 'dirac-wms[jabber]'")
        self.port, self.process = free_port(), None
        # It refuses to run as root, and its own account can't reach pytest's folders.
        self._user = "prosody" if os.geteuid() == 0 else None
        self.folder = Path(tempfile.mkdtemp(prefix="prosody-", dir="/tmp"))
        self.ca_file = self.folder / "tls.crt"
        own_identity(self.folder, ["localhost"])
        accounts = self.folder / "data/localhost/accounts"
        accounts.mkdir(parents=True)
        for name in names:
            (accounts / f"{name}.dat").write_text(f'return {{ ["password"] = "{password(name)}"; }};\n')
            (self.folder / f"{name}.password").write_text(f"{password(name)}\r\n")
        tls_settings = {"tls": str(tls).lower(), "tls_module": '"tls"' if tls else ""}
        settings = _SETTINGS.format(folder=self.folder, port=self.port, **tls_settings)
        (self.folder / "prosody.cfg.lua").write_text(settings)
        for path in (self.folder, *self.folder.rglob("*")) if self._user else ():
            shutil.chown(path, self._user)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        command = [self._program, "-F", "--config", self.folder / "prosody.cfg.lua"]
        self.process = subprocess.Popen(command, user=self._user, cwd=self.folder, stdout=subprocess.DEVNULL)
        until(self._listens, "Prosody to listen")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def account(self, name, **more):
        """The `jabber` settings of a server or an agent."""
        return {
            "address": f"{name}@localhost",
            "password_file": str(self.folder / f"{name}.password"),
            "host": "127.0.0.1",
            "port": self.port,
            "ca_file": str(self.ca_file),
            **more,
        }

    def _listens(self):
        assert self.process.poll() is None, "Prosody has exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Person:
    """An ordinary chat client, which shares no code with ours. `heard` has the messages that it got."""

    def __init__(self, prosody, name):
        self.heard = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._do(self._log_in(prosody, name))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._do(self._leave())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def say(self, text, to="wms@localhost"):
        self.send(self._client.make_message(to, text, mtype="chat"))

    def send(self, stanza):
        """Returns once Prosody has passed it on."""

        async def send():
            self._client.send(stanza)
            await self._client.plugin["xep_0199"].ping()

        self._do(send())

    def ask(self, text):
        count = len(self.heard)
        self.say(text)
        return until(lambda: self.heard[count:], "an answer")[0]

    def _do(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE_SECONDS)

    async def _log_in(self, prosody, name):
        client = self._client = slixmpp.ClientXMPP(f"{name}@localhost", password(name))
        client.ca_certs, client.enable_direct_tls = prosody.ca_file, False
        client.register_plugin("xep_0199")
        client.add_event_handler("message", lambda message: self.heard.append(message["body"]))
        client.connect("127.0.0.1", prosody.port)
        await client.wait_until("session_start", PATIENCE_SECONDS)
        client.send_presence()
        await client.plugin["xep_0199"].ping()

    async def _leave(self):
        self._client.abort()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
