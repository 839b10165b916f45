"""Where the console sends people to sign in. The browser does the rest, so no token passes through here."""

import asyncio
import re
import time
from typing import Any

import httpx

from threadgate.auth.keys import FETCH_ERRORS, REFRESH_SECONDS, RETRY_SECONDS, discover
from threadgate.errors import StartupError
from threadgate.logs import log
from threadgate.settings import PREFIX, Settings

# The origin goes into a Content-Security-Policy, where a space or a semicolon would start something else.
_ADDRESS = re.compile(r"(https://[\w.-]+(:\d+)?|http://(localhost|127\.0\.0\.1)(:\d+)?)([/?]\S*)?", re.ASCII)


def origin_of(url: str) -> str:
    if not (match := _ADDRESS.fullmatch(url)):
        raise ValueError(f"{url!r} is not an https URL")
    return match[1]


class ConsoleSignIn:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._urls = [url for url in (settings.console_authorization_url, settings.console_token_url) if url]
        self._discover_at = float("inf") if self._urls else float("-inf")
        self._lock = asyncio.Lock()
        names = f"{PREFIX}CONSOLE_AUTHORIZATION_URL and {PREFIX}CONSOLE_TOKEN_URL"
        if len(self._urls) == 1:
            raise StartupError(f"Set both {names}, or neither.")
        try:
            for url in self._urls:
                origin_of(url)
        except ValueError as error:
            raise StartupError(f"{names}: {error}.") from None

    async def options(self) -> dict[str, Any]:
        """Returns what the page needs to sign in: nothing without a client id, and no URLs until they are known."""
        settings = self._settings
        if not settings.console_client_id:
            return {}
        if not (self._urls and self._lock.locked()):  # known URLs serve while another request refreshes them
            async with self._lock:
                if time.monotonic() > self._discover_at:
                    await self._discover()
        return {
            "client_id": settings.console_client_id,
            "scope": " ".join(settings.console_scopes),
            "parameters": settings.console_authorization_parameters,
            **dict(zip(("authorization_url", "token_url"), self._urls, strict=False)),
        }

    async def _discover(self) -> None:
        try:
            async with httpx.AsyncClient(timeout=3) as http:
                urls = await discover(http, self._settings.jwt_issuer, "authorization_endpoint", "token_endpoint")
            for url in urls:
                origin_of(url)
        except FETCH_ERRORS as error:
            log.warning("console_sign_in_unavailable", error=repr(error))
            self._discover_at = time.monotonic() + RETRY_SECONDS
        else:
            self._urls, self._discover_at = urls, time.monotonic() + REFRESH_SECONDS
