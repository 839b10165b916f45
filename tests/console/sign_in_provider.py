"""An OpenID provider with one user, as strict about a public client as a real one."""

import base64
import hashlib
import json
import secrets
from urllib.parse import parse_qsl, urlencode, urlsplit

from tests.helpers import APPROVE, READ, RUN
from tests.identity_provider import Provider, key

CLIENT_ID, AUDIENCE, SCOPE = "console", "api", f"openid {READ} {RUN} {APPROVE}"


class SignInProvider(Provider):
    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = type("Handler", (_SigningIn, self.RequestHandlerClass), {})
        self.publish(key(), issuer=self.url)
        self.configuration = self.documents[f"{self.url}/.well-known/openid-configuration"]
        self.configuration |= {"authorization_endpoint": f"{self.url}/authorize", "token_endpoint": f"{self.url}/token"}
        self.redirect_uri = None
        self.answer = {}  # replaces members of the redirect's query
        self.codes, self.refresh_tokens, self.grants = {}, set(), []

    def authorize(self, asked):
        """The query that the browser is sent back with."""
        expected = {"response_type": "code", "client_id": CLIENT_ID, "code_challenge_method": "S256"}
        expected |= {"redirect_uri": self.redirect_uri, "scope": SCOPE, "audience": AUDIENCE}
        if not expected.items() <= asked.items() or len(asked.get("state", "")) < 22:
            return {"error": "invalid_request", "state": asked.get("state")}
        code = secrets.token_hex(16)
        self.codes[code] = asked["code_challenge"]
        return {"code": code, "state": asked["state"]} | self.answer

    def redeem(self, form):
        """Each code and refresh token is good once."""
        self.grants.append(form["grant_type"])
        if form["grant_type"] == "refresh_token":
            valid = form["refresh_token"] in self.refresh_tokens
            self.refresh_tokens.discard(form["refresh_token"])
        else:
            digest = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
            valid = self.codes.pop(form["code"], None) == digest.decode().rstrip("=")
            valid &= form["redirect_uri"] == self.redirect_uri and 43 <= len(form["code_verifier"]) <= 128
        if not valid or form["client_id"] != CLIENT_ID:
            return None
        self.refresh_tokens.add(refresh_token := secrets.token_hex(16))
        return {"access_token": self.token(), "refresh_token": refresh_token, "token_type": "Bearer"}

    def token(self, **changes):
        claims = {"iss": self.url, "aud": AUDIENCE, "sub": "alice", "tenant_id": "acme", "scope": SCOPE}
        return key().sign(claims | changes)


class _SigningIn:
    def do_GET(self):
        address = urlsplit(self.path)
        if address.path != "/authorize":
            return super().do_GET()
        answer = self.server.authorize(dict(parse_qsl(address.query)))
        self.send_response(302)
        self.send_header("Location", f"{self.server.redirect_uri}?{urlencode(answer)}")
        self.end_headers()

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        tokens = self.server.redeem(form)
        self.send_response(200 if tokens else 400)
        self.send_header("Access-Control-Allow-Origin", "http://" + urlsplit(self.server.redirect_uri).netloc)
        self.end_headers()
        self.wfile.write(json.dumps(tokens or {"error": "invalid_grant"}).encode())
