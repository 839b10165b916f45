"""Decides which URLs webhooks may go to. None is allowed until the operator lists some."""

import httpx

from threadgate.errors import InvalidRequest, StartupError
from threadgate.project.manifest import Manifest
from threadgate.project.policy import FILE_NAME, Policy
from threadgate.settings import PREFIX, Settings


class Allowlist:
    """The allowed URLs. An entry allows its own scheme, host and port, and every path at or below its own."""

    def __init__(self, settings: Settings, manifest: Manifest, policy: Policy) -> None:
        self._entries = []
        for entry in [] if manifest.http.disable_webhooks else settings.webhook_allowlist:
            url = _parse(entry)
            if url is None or url.query:
                raise StartupError(f"{PREFIX}WEBHOOK_ALLOWLIST: write {entry!r} as https://host or https://host/path.")
            self._entries.append(url)
        for graph_id, rules in policy.graphs.items():
            if rules.approval_webhook and not self.allows(rules.approval_webhook):
                raise StartupError(
                    f"{FILE_NAME}: the approval_webhook of {graph_id} is not on {PREFIX}WEBHOOK_ALLOWLIST."
                )

    def __bool__(self) -> bool:
        return bool(self._entries)

    def allows(self, address: str) -> bool:
        url = _parse(address)
        return url is not None and any(
            (url.scheme, url.raw_host, url.port) == (entry.scheme, entry.raw_host, entry.port)
            and f"{url.path}/".startswith(f"{entry.path.rstrip('/')}/")
            for entry in self._entries
        )

    def require(self, address: str) -> None:
        if not self.allows(address):
            raise InvalidRequest(f"webhook must be an absolute URL on the server's {PREFIX}WEBHOOK_ALLOWLIST.")


def _parse(address: str) -> httpx.URL | None:
    """Parses a URL as the client that sends to it does, so that both see the same host."""
    try:
        url = httpx.URL(address)
        if url.scheme not in ("http", "https") or not url.host or url.userinfo:
            return None
    except httpx.InvalidURL, UnicodeError:
        return None
    # A receiver may decode these into a step out of the allowed path.
    return None if any(mark in url.path for mark in ("/..", "\\", "%")) else url
