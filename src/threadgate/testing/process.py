"""A `threadgate serve` process that a test can talk to, read the log of, and kill."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import httpx
from pydantic import SecretStr

from threadgate.auth.caller import THREAD_PERMISSIONS
from threadgate.auth.signing import sign
from threadgate.settings import PREFIX, IssuerSettings

if TYPE_CHECKING:
    from langgraph_sdk.client import LangGraphClient, SyncLangGraphClient

_SECRET = secrets.token_hex(32)  # shared by all gateways of a test run, so that they are replicas of each other
_ISSUER = IssuerSettings(jwt_issuer=["threadgate-test"], jwt_audience=["threadgate"], jwt_secret=SecretStr(_SECRET))
_START_SECONDS = 90


class _Borrowed(httpx.BaseTransport):
    """Closing one client must not cut the streams of the others that share its connections."""

    def __init__(self, transport: httpx.BaseTransport) -> None:
        self._transport = transport

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return self._transport.handle_request(request)


class GatewayProcess:
    def __init__(
        self,
        config: Path,
        database_url: str,
        environment: Mapping[str, str] | None = None,
        arguments: Sequence[str] = (),
    ) -> None:
        if not config.is_file():
            raise FileNotFoundError(f"There is no {config}. Override the threadgate_config fixture to name yours.")
        self.config, self.database_url, self.port = config.resolve(), database_url, 0
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(PREFIX)} | {
            f"{PREFIX}ENV_FILE": os.devnull,  # the project's .env may point at a real database or provider
            f"{PREFIX}DATABASE_URL": database_url,
            f"{PREFIX}JWT_ISSUER": _ISSUER.jwt_issuer[0],
            f"{PREFIX}JWT_AUDIENCE": _ISSUER.jwt_audience[0],
            f"{PREFIX}JWT_SECRET": _SECRET,
            **(environment or {}),
        }
        self._arguments = arguments
        self._folder = tempfile.TemporaryDirectory(prefix="threadgate-log-")
        self.log_file = Path(self._folder.name) / "gateway.log"
        self._log_start = 0
        self._transport = httpx.HTTPTransport(verify=False, limits=httpx.Limits(max_connections=None))  # plain HTTP
        self.process: subprocess.Popen[bytes]

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def start(self, *, wait: bool = True) -> Self:
        """Also starts it again after `kill` or `stop`, on the same port."""
        self.log_file.touch()
        self._log_start = self.log_file.stat().st_size
        self.process = self._spawn(["serve", "--config", str(self.config), "--port", str(self.port), *self._arguments])
        return self.wait_until_listening() if wait else self

    def _spawn(self, arguments: list[str]) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "threadgate", *arguments]
        with self.log_file.open("ab") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, env=self.environment, cwd=self.config.parent)

    def wait_until_listening(self) -> Self:
        deadline = time.monotonic() + _START_SECONDS
        while True:
            exited = self.process.poll() is not None
            with self.log_file.open("rb") as log:
                log.seek(self._log_start)
                output = log.read()
            for line in output.split(b"\n")[:-1]:
                if b'"event":"listening"' in line:
                    self.port = json.loads(line)["port"]
                    return self
            if exited or time.monotonic() > deadline:
                raise RuntimeError(f"The gateway did not start:\n{output[-4000:].decode(errors='replace')}")
            time.sleep(0.05)

    def stop(self) -> int:
        """SIGTERM, as a deploy sends. Returns the exit status."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(_START_SECONDS)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def close(self) -> None:
        if "--workers" in self._arguments:
            self.stop()  # its children would outlive a kill
        self.kill()
        self._transport.close()
        self._folder.cleanup()

    def token(
        self,
        user: str = "alice",
        tenant: str = "acme",
        *,
        permissions: Iterable[str] = THREAD_PERMISSIONS,
        roles: Iterable[str] = (),
        session: str | None = None,
        lifetime: float = 3600,
    ) -> str:
        scopes = permissions.split() if isinstance(permissions, str) else permissions
        roles = [roles] if isinstance(roles, str) else roles
        return sign(_ISSUER, user=user, tenant=tenant, scopes=scopes, roles=roles, session=session, lifetime=lifetime)

    def headers(self, user: str = "alice", tenant: str = "acme", **claims: Any) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token(user, tenant, **claims)}"}

    def client(self, user: str = "alice", tenant: str = "acme", **claims: Any) -> httpx.Client:
        """Takes the arguments of `token`. Its connections are closed with the gateway."""
        headers, transport = self.headers(user, tenant, **claims), _Borrowed(self._transport)
        return httpx.Client(base_url=self.url, headers=headers, timeout=60, transport=transport, trust_env=False)

    def async_client(self, user: str = "alice", tenant: str = "acme", **claims: Any) -> httpx.AsyncClient:
        headers = self.headers(user, tenant, **claims)
        return httpx.AsyncClient(base_url=self.url, headers=headers, timeout=60, verify=False, trust_env=False)

    def sdk(self, user: str = "alice", tenant: str = "acme", **claims: Any) -> SyncLangGraphClient:
        """Unlike the SDK's own constructors, this picks up no API key or proxy from the environment."""
        from langgraph_sdk.client import SyncLangGraphClient

        return SyncLangGraphClient(self.client(user, tenant, **claims))

    def async_sdk(self, user: str = "alice", tenant: str = "acme", **claims: Any) -> LangGraphClient:
        from langgraph_sdk.client import LangGraphClient

        return LangGraphClient(self.async_client(user, tenant, **claims))

    def logs(self, **wanted: Any) -> list[dict[str, Any]]:
        """The log lines so far that have these fields, such as `event="denied"`."""
        needles = [
            json.dumps(value).encode() for value in wanted.values() if isinstance(value, str) and value.isascii()
        ]
        lines = [line for line in self.log_file.read_bytes().split(b"\n")[:-1] if all(one in line for one in needles)]
        return [line for line in map(json.loads, lines) if wanted.items() <= line.items()]
