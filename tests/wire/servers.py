"""Small servers on loopback, for the transport to talk to."""

import contextlib
import datetime
import functools
import hashlib
import ipaddress
import json
import select
import socket
import socketserver
import ssl
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from dirac_wms.wire import proof

# What a server here can show that it knows, to a caller with no fingerprint.
TOKENS = ("t", "token", "secret", "agent", "the-pilots-token", "wrong")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        path, _, query = self.path.partition("?")
        if path.endswith(proof.PROOF_PATH):
            self._prove(**dict(parse_qsl(query)))
            return
        self.server.seen.append(self)
        self.server.behaviour(self)

    do_GET = do_PUT = do_POST = do_CONNECT = do_HEAD = do_DELETE = do_MKCOL = do_PROPFIND = serve

    def _prove(self, hint, nonce):
        hashes = (hashlib.sha256(token.encode()).hexdigest() for token in self.server.tokens)
        if key := next((key for key in hashes if key.startswith(hint)), None):
            self.answer(proof.signature(key, nonce, self.server.certificate.fingerprint).encode())
        else:
            self.refuse(404, "not_found")

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def answer(self, value, status=200, **headers):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content-Length": str(len(data)), **headers}.items():
            self.send_header(name, text)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def refuse(self, status, code, message="no", **details):
        self.answer({"error": {"code": code, "message": message, "details": details}}, status)

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """Gives each request's Handler to `behaviour`.

    Like the real server on loopback, it has an http address, speaks TLS too, and proves it knows `tokens`.
    With a `certificate` it is a stranger at an https address, and knows none.
    """

    request_queue_size = 64

    def __init__(self, behaviour, certificate=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.behaviour = behaviour
        self.seen = []
        self.port = self.server_address[1]
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.port}"
        self.tokens = () if certificate else TOKENS
        self.certificate = certificate or _usual_certificate()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, request, address):
        with contextlib.suppress(OSError), with_tls_if_asked(request, self.certificate.context) as request:
            super().finish_request(request, address)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Listener(socketserver.ThreadingTCPServer):
    """Gives each socket to `behaviour`, and `heard` to add to. `faults` are its failed assertions."""

    allow_reuse_address = True

    def __init__(self, behaviour, port=0, host="127.0.0.1"):
        super().__init__((host, port), None)
        self.url = f"http://{host}:{self.server_address[1]}"
        self.behaviour, self.heard, self.faults, self.visits = behaviour, bytearray(), [], 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, request, _):
        self.visits += 1
        try:
            with contextlib.suppress(OSError):
                self.behaviour(request, self.heard)
        except AssertionError as fault:
            self.faults.append(fault)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def with_tls_if_asked(sock, context):
    """A socket for the caller to close, besides `sock`."""
    own = sock.dup()
    return context.wrap_socket(own, server_side=True) if sock.recv(1, socket.MSG_PEEK) == b"\x16" else own


@functools.cache
def _usual_certificate():
    with tempfile.TemporaryDirectory() as folder:
        return Certificate(Path(folder, "server.pem"))


def echo(request):
    request.answer(json.loads(request.body()))


def tunnel(request):
    """What a proxy does with CONNECT, though only ever to loopback."""
    with socket.create_connection(("127.0.0.1", int(request.path.rpartition(":")[2]))) as far:
        request.send_response(200)
        request.end_headers()
        request.close_connection = True
        peers = {far: request.connection, request.connection: far}
        while True:
            for source in select.select(list(peers), [], [])[0]:
                if not (data := source.recv(65536)):
                    return
                peers[source].sendall(data)


class Certificate:
    """Self-signed, for 127.0.0.1."""

    def __init__(self, path):
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
            .add_extension(names, critical=False)
            .sign(key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        path.write_bytes(secret + certificate.public_bytes(pem))
        self.path = path
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(path)
        self.fingerprint = hashlib.sha256(certificate.public_bytes(serialization.Encoding.DER)).hexdigest()
