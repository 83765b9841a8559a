"""An OpenID Connect issuer on loopback, which signs whatever claims a test asks for."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

AUDIENCE = "https://wms.example.org"
METADATA = "/.well-known/openid-configuration"
_KEYS = {
    "ES256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "RS256": lambda bits=2048: rsa.generate_private_key(65537, bits),
    "EdDSA": ed25519.Ed25519PrivateKey.generate,
}
_PROFILES = {
    "oidc": {},
    "wlcg": {"wlcg.ver": "1.0", "jti": "j", "wlcg.groups": ["/atlas"]},
    "scitokens": {"ver": "scitoken:2.0", "scope": "queue"},
}


class Issuer:
    """`pages` overrule what it serves: bytes, an object, a status or a redirect. `answering` can stop it."""

    def __init__(self, profile="oidc", path="", tls=None):
        self.profile, self.now = profile, time.time()
        self.keys, self.pages, self.requests = {}, {}, []
        self.answering = threading.Event()
        self.answering.set()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.issuer = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        self.url, self._path = self.origin + path, path.rstrip("/")
        self.add_key("one")
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()

    def add_key(self, key_id, algorithm="ES256", **options):
        self.keys[key_id] = algorithm, _KEYS[algorithm](**options)

    def settings(self, **changes):
        known = {"name": "iam", "url": self.url, "profile": self.profile, "audiences": [AUDIENCE]}
        return {**known, "groups": {"/atlas": "atlas"}, "default_group": "guests", **changes}

    def claims(self, changes=()):
        """A value of None removes the claim."""
        times = {"iat": int(self.now), "nbf": int(self.now), "exp": int(self.now) + 1200}
        usual = {"iss": self.url, "sub": "ana", "aud": AUDIENCE, **times, **_PROFILES[self.profile]}
        return {name: value for name, value in (usual | dict(changes)).items() if value is not None}

    def token(self, changes=(), key_id="one", named=True):
        algorithm, key = self.keys[key_id]
        payload = json.dumps(self.claims(changes)).encode()
        return jwt.PyJWS().encode(payload, key, algorithm, {"kid": key_id} if named else None)

    def metadata(self):
        return {"issuer": self.url, "jwks_uri": f"{self.origin}/keys"}

    def page(self, path):
        keys = [
            {**jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True), "kid": key_id}
            for key_id, (algorithm, key) in self.keys.items()
        ]
        return {self._path + METADATA: self.metadata(), "/keys": {"keys": keys}, **self.pages}.get(path, 404)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        issuer = self.server.issuer
        issuer.requests.append(self.path)
        issuer.answering.wait()
        page = issuer.page(self.path)
        self.send_response(page if isinstance(page, int) else 302 if isinstance(page, str) else 200)
        if isinstance(page, str):
            self.send_header("Location", page)
        body = page if isinstance(page, bytes) else json.dumps(page).encode()
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
