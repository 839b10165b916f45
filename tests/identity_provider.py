"""An identity provider on loopback: it publishes keys, signs tokens, and can go down."""

import functools
import json
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from threadgate.auth.tokens import Authenticator
from threadgate.errors import InvalidToken
from threadgate.project.policy import Policy


class Key:
    def __init__(self, name, algorithm):
        self.name, self.algorithm = name, algorithm
        elliptic = algorithm == "ES256"
        self.private = ec.generate_private_key(ec.SECP256R1()) if elliptic else rsa.generate_private_key(65537, 2048)
        self.public = self.private.public_key()

    def jwk(self, **members):
        entry = jwt.get_algorithm_by_name(self.algorithm).to_jwk(self.public, as_dict=True)
        return present(entry | {"kid": self.name, "alg": self.algorithm, "use": "sig"} | members)

    def pem(self):
        return self.public.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)

    def certificate(self):
        name, now = x509.Name.from_rfc4514_string("CN=signer"), datetime.now(UTC)
        builder = x509.CertificateBuilder(name, name, self.public, 1, now, now + timedelta(days=1))
        return builder.sign(self.private, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()

    def sign(self, claims, algorithm=None, **header):
        payload = json.dumps(present({"exp": int(time.time()) + 600} | claims)).encode()
        algorithm = algorithm or self.algorithm
        signer = jwt.PyJWK(jwt.get_algorithm_by_name(algorithm).to_jwk(self.private, as_dict=True), algorithm)
        return jwt.api_jws.encode(payload, signer, algorithm, headers=present({"kid": self.name} | header))


_cached_key = functools.cache(Key)


def key(name="first", algorithm="RS256"):
    return _cached_key(name, algorithm)


def present(members):
    return {name: value for name, value in members.items() if value is not None}


class Provider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.documents, self.requests = {}, []
        self.failure = None  # an HTTP status, "garbage" or "hang-up"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, *entries, at=None, issuer=None):
        """With an `issuer`, also its discovery document."""
        at = at or f"{self.url}/keys"
        self.documents[at] = {"keys": [entry.jwk() if isinstance(entry, Key) else entry for entry in entries]}
        if issuer:
            discovery = issuer.rstrip("/") + "/.well-known/openid-configuration"
            self.documents[discovery] = {"issuer": issuer, "jwks_uri": at}
        return at


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        provider = self.server
        provider.requests.append(self.path)
        if provider.failure == "hang-up":
            return
        document = provider.documents.get(provider.url + self.path)
        self.send_response(provider.failure if isinstance(provider.failure, int) else 200 if document else 404)
        self.end_headers()
        self.wfile.write(b"<html>" if provider.failure else json.dumps(document).encode())

    def log_message(self, *_):
        pass


async def started(settings, policy=None):
    authenticator = Authenticator(settings, (policy or Policy()).permissions_of)
    await authenticator.load_keys()
    return authenticator


async def refusal(authenticator, token):
    with pytest.raises(InvalidToken) as caught:
        await authenticator.authenticate(token, None)
    return caught.value.detail
