"""Real S3, XRootD, GridFTP and WebDAV servers on loopback, each with its data in a temporary folder.

Import the fixture `storage_servers` into a conftest.py, and mark the tests that use it `server`:

    server = storage_servers("s3")           # started on first use, and kept for the session
    server.element("near", sites=["A"])      # an entry for `storage_elements`, at a new, empty place
    server.environment                       # what a pilot's copy command needs

A test that kills a server starts its own, as in `with XRootD() as server`.
"""

import base64
import contextlib
import hmac
import importlib.util
import json
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import pytest

from dirac_wms.storage.macaroons import Macaroon
from tests.support.needs import free_port, missing, program

HOW = "run scripts/install-storage-servers as root"

# XRootD has no setting for the address to listen on.
LOOPBACK_SHIM = """
#include <arpa/inet.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>
int bind(int fd, const struct sockaddr *address, socklen_t size) {
    if (address->sa_family == AF_INET) {
        struct sockaddr_in own = *(const struct sockaddr_in *)address;
        const char *chosen = getenv("LISTEN_ADDRESS");
        own.sin_addr.s_addr = chosen ? inet_addr(chosen) : htonl(INADDR_LOOPBACK);
        return syscall(SYS_bind, fd, &own, sizeof own);
    }
    if (address->sa_family == AF_INET6) {
        struct sockaddr_in6 own = *(const struct sockaddr_in6 *)address;
        own.sin6_addr = in6addr_loopback;
        return syscall(SYS_bind, fd, &own, sizeof own);
    }
    return syscall(SYS_bind, fd, address, size);
}
"""


class _Server:
    address = "127.0.0.1"

    def __init__(self):
        # Not pytest's folder: this one holds Unix sockets, so it must be short, and `nobody` must reach it.
        self.folder = Path(tempfile.mkdtemp(prefix="wms-se-", dir="/tmp"))
        self.port = free_port()
        self.environment = {}
        self._process = None
        try:
            self._start()
        except BaseException:
            self.remove()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.remove()

    def element(self, name, **more):
        return {"name": name, **self._settings(uuid.uuid4().hex[:12]), **more}

    def freeze(self):
        """Connections stay open and new ones are accepted, but nothing answers."""
        os.killpg(self._process.pid, signal.SIGSTOP)

    def kill(self):
        if self._process and self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def remove(self):
        self.kill()
        shutil.rmtree(self.folder)

    def _spawn(self, *command, **environment):
        account = {}
        if os.geteuid() == 0:
            # XRootD refuses to run as root, and GridFTP to log anyone in as root.
            user = _server_user()
            account = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            for path in (self.folder, *self.folder.glob("server/**/*"), self.folder / "server"):
                os.chown(path, user.pw_uid, user.pw_gid)
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                command,
                cwd=self.folder / "server",
                env={"PATH": os.defpath, "HOME": f"{self.folder}/server", **environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **account,
            )
        self._wait_for(lambda: socket.create_connection((self.address, self.port)).close(), OSError)

    def _wait_for(self, attempt, failure):
        deadline = time.monotonic() + 90
        while True:
            try:
                return attempt()
            except failure as error:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    log = (self.folder / "log").read_text(errors="replace")[-4000:]
                    raise RuntimeError(f"{type(self).__name__} did not start:\n{log}") from error
                time.sleep(0.05)

    def _make(self, name):
        path = self.folder / name
        path.mkdir(parents=True)
        return path

    def _make_certificates(self, hosts):
        """With a throw-away authority. Returns the folder that holds that."""
        program("openssl", HOW)

        def openssl(*arguments):
            command = ["openssl", *arguments]
            return subprocess.run(command, cwd=self.folder, check=True, capture_output=True, text=True).stdout

        def issue(stem, name, *options):
            new = ("req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-config", os.devnull)
            openssl(
                *new, "-subj", f"/O=Test/CN={name}", "-keyout", f"{stem}.key", "-out", f"{stem}.crt", *options
            )

        def extensions(*values):
            return [word for value in values for word in ("-addext", value)]

        issue("ca", "ca", *extensions("basicConstraints=critical,CA:TRUE", "keyUsage=keyCertSign,cRLSign"))
        leaf = ["-CA", "ca.crt", "-CAkey", "ca.key"]
        leaf += extensions("basicConstraints=critical,CA:FALSE", "keyUsage=digitalSignature,keyEncipherment")
        issue("server/host", "localhost", *leaf, *extensions(f"subjectAltName={hosts}"))
        issue("user", "user", *leaf)
        # Clients take a certificate followed by its key in place of a proxy.
        proxy = self.folder / "user.pem"
        proxy.touch(0o600)
        proxy.write_text((self.folder / "user.crt").read_text() + (self.folder / "user.key").read_text())
        # They find an authority by its subject's hash, and want a signing policy beside it.
        trusted = self._make("server/trusted")
        stem = openssl("x509", "-in", "ca.crt", "-noout", "-hash").strip()
        shutil.copy(self.folder / "ca.crt", trusted / f"{stem}.0")
        (trusted / f"{stem}.signing_policy").write_text(
            "access_id_CA X509 '/O=Test/CN=ca'\npos_rights globus CA:sign\n"
            "cond_subjects globus '\"/O=Test/*\"'\n"
        )
        return trusted


class S3(_Server):
    """SeaweedFS, which checks signatures. Pilots need no environment for it."""

    BUCKET = "wms"
    ACCESS_KEY = "TESTACCESSKEY"
    SECRET_KEY = "test-secret-key"

    def _settings(self, prefix):
        return {
            "type": "s3",
            "url": f"s3://{self.BUCKET}/{prefix}",
            "endpoint": f"http://127.0.0.1:{self.port}",
            "access_key": self.ACCESS_KEY,
            "secret_key": self.SECRET_KEY,
        }

    def _start(self):
        _need_module("s3fs", "s3")
        prefix = os.environ.get("SEAWEEDFS_PREFIX", "/opt/dirac-wms-test/seaweedfs")
        weed = shutil.which(f"{prefix}/bin/weed") or program("weed", HOW)
        data = self._make("server/data")
        identity = {
            "name": "test",
            "actions": ["Admin", "Read", "Write", "List"],
            "credentials": [{"accessKey": self.ACCESS_KEY, "secretKey": self.SECRET_KEY}],
        }
        (data.parent / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [
            f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.port = ports["s3.port"]
        self._spawn(
            *(weed, "server", "-dir=data", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"),
            *("-volume.max=200", "-volume.minFreeSpace=0", "-filer", "-filer.localSocket=filer.sock"),
            *("-s3", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-s3.config=s3.json"),
            *(f"-{name}={port}" for name, port in ports.items()),
        )
        self._make_bucket()

    def _make_bucket(self):
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.session import Session

        # With keys and a defaults mode given, the client has nothing to ask a metadata service.
        client = Session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=f"http://127.0.0.1:{self.port}",
            aws_access_key_id=self.ACCESS_KEY,
            aws_secret_access_key=self.SECRET_KEY,
            config=Config(defaults_mode="legacy", proxies={}, retries={"total_max_attempts": 1}),
        )
        with contextlib.closing(client):
            failures = (BotoCoreError, ClientError)
            self._wait_for(lambda: client.create_bucket(Bucket=self.BUCKET), failures)
            self._wait_for(
                lambda: client.put_object(Bucket=self.BUCKET, Key="up", Body=b"x" * 9999), failures
            )


class XRootD(_Server):
    """One data server with no authentication. `data` is the folder that it exports."""

    def _settings(self, prefix):
        return {"type": "xrootd", "url": f"root://127.0.0.1:{self.port}//{prefix}"}

    def _start(self):
        _need_module("XRootD", "xrootd")
        program("xrdcp", HOW)
        # By default a client that finds the port closed tries again for many minutes.
        self.environment = {"XRD_CONNECTIONRETRY": "1"}
        self.data = self._make("server/data")
        self._start_xrootd()

    def _start_xrootd(self, settings=""):
        server, compiler = (program(name, HOW) for name in ("xrootd", "cc"))
        home = self.data.parent
        shim = home / "loopback.so"
        compile_shim = [compiler, "-shared", "-fPIC", "-o", shim, "-x", "c", "-"]
        subprocess.run(compile_shim, input=LOOPBACK_SHIM, text=True, check=True)
        (home / "xrootd.cfg").write_text(
            f"xrd.port {self.port}\nall.export /\noss.localroot {self.data}\n"
            f"all.adminpath {home}\nall.pidpath {home}\nxrootd.chksum adler32\n{settings}"
        )
        variables = {"LD_PRELOAD": str(shim), "LISTEN_ADDRESS": self.address}
        self._spawn(server, "-I", "v4", "-c", f"{home}/xrootd.cfg", **variables)


class WebDAV(XRootD):
    """XRootD's HTTP module with TLS and macaroons, as on grid storage. Pilots need no environment for it.

    It listens on `address`, which is loopback unless the caller is in a network namespace of its own. Its
    URL and its certificate have `name`, or else that address.
    """

    ALL_RIGHTS = "DOWNLOAD,UPLOAD,DELETE,MANAGE,LIST"

    def __init__(self, address="127.0.0.1", name=None):
        self.address, self.name = address, name or address
        super().__init__()

    def token(self, activities=ALL_RIGHTS, caveats=()):
        """A macaroon for all paths, made from the server's secret.

        One that the server issued would name a user, and XRootD then lets it delete whatever that user may.
        """
        key = hmac.digest(b"macaroons-key-generator", self._secret, "sha256")
        fields = b"0012location test\n0011identifier a\n002fsignature %s\n" % hmac.digest(key, b"a", "sha256")
        end = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 23 * 3600))
        blank = Macaroon(base64.urlsafe_b64encode(fields).decode())
        return blank.narrowed([f"activity:{activities}", f"before:{end}", *caveats])

    def plant(self, element, path, data):
        """Puts a file on an element behind dirac-wms's back, and returns where it lies."""
        file = self.data / element["url"].rpartition("/")[2] / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
        user = _server_user()
        for each in (file, *(folder for folder in file.parents if self.data in folder.parents)):
            os.chown(each, user.pw_uid, user.pw_gid)
        return file

    def _settings(self, prefix):
        """Each element has a token file of its own, which a test may rewrite."""
        token_file = self.folder / f"{prefix}.token"
        token_file.write_text(self.token())
        url = f"https://{self.name}:{self.port}/{prefix}"
        files = {"token_file": str(token_file), "ca_file": str(self.ca_file)}
        return {"type": "webdav", "url": url, **files, "trust_macaroons": True}

    def _start(self):
        if not list(Path("/usr/lib").glob("*/libXrdMacaroons*")):
            missing("XRootD's plug-in for macaroons", HOW)
        self.data = self._make("server/data")
        home = self.data.parent
        kind = "IP" if self.name == self.address else "DNS"
        trusted = self._make_certificates(f"{kind}:{self.name}")
        self.ca_file, self.certificate_file = self.folder / "ca.crt", self.folder / "user.pem"
        (home / "secret").touch(0o600)
        self._secret = os.urandom(64)
        (home / "secret").write_bytes(base64.encodebytes(self._secret))
        (home / "grid-mapfile").write_text('"/O=Test/CN=user" wms\n')
        (home / "authdb").write_text("u wms / a\n")
        self._start_xrootd(f"""
            xrd.protocol XrdHttp:{self.port} libXrdHttp.so
            xrd.tls {home}/host.crt {home}/host.key
            xrd.tlsca certdir {trusted}
            all.sitename test
            http.gridmap {home}/grid-mapfile
            # Without this line the Authorization header is ignored.
            http.header2cgi Authorization authz
            http.exthandler xrdmacaroons libXrdMacaroons.so
            macaroons.secretkey {home}/secret
            ofs.authorize
            ofs.authlib libXrdMacaroons.so
            acc.authdb {home}/authdb
            """)


class GridFTP(_Server):
    """With a throw-away certificate authority. `data` is the folder that it exports."""

    def _settings(self, prefix):
        url = f"gsiftp://localhost:{self.port}{self.data}/{prefix}"
        return {"type": "gridftp", "url": url, "environment": dict(self.environment)}

    def _start(self):
        names = ("globus-gridftp-server", "globus-url-copy", "gfal-stat", "openssl")
        server, *_ = (program(name, HOW) for name in names)
        self.data = self._make("server/data")
        home = self.data.parent
        self.folder.chmod(0o755)
        trusted = self._make_certificates(f"DNS:localhost,DNS:{socket.gethostname()},IP:127.0.0.1")
        (home / "grid-mapfile").write_text(f'"/O=Test/CN=user" {_server_user().pw_name}\n')
        # An empty file keeps /etc/gridftp.conf out of it.
        (home / "gridftp.conf").touch()
        self.environment = {"X509_CERT_DIR": str(trusted), "X509_USER_PROXY": f"{self.folder}/user.pem"}
        self._spawn(
            *(server, "-c", f"{home}/gridftp.conf", "-port", str(self.port), "-disable-usage-stats"),
            *("-control-interface", "127.0.0.1", "-data-interface", "127.0.0.1"),
            *("-restrict-paths", str(self.data), "-allow-disabled-login"),
            GRIDMAP=f"{home}/grid-mapfile",
            X509_CERT_DIR=str(trusted),
            X509_USER_CERT=f"{home}/host.crt",
            X509_USER_KEY=f"{home}/host.key",
        )


SERVERS = {"s3": S3, "xrootd": XRootD, "gridftp": GridFTP, "webdav": WebDAV}


@pytest.fixture(scope="session")
def storage_servers():
    """A function from a type of element to its running server."""
    running = {}
    with contextlib.ExitStack() as stack:

        def get(kind):
            if kind not in running:
                running[kind] = stack.enter_context(SERVERS[kind]())
            return running[kind]

        yield get


def _server_user():
    return pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())


def _need_module(module, extra):
    if importlib.util.find_spec(module) is None:
        missing(module, f"pip install -e '.[{extra}]'")


def _free_ports(count):
    ports = set()
    while len(ports) < count:
        ports.add(free_port())
    return list(ports)
