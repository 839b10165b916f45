"""Pages and their files, with headers that keep everything else out."""

from collections.abc import Mapping
from pathlib import Path

from fastapi import Request, Response
from starlette.staticfiles import StaticFiles

_BASE_POLICY = {
    "default-src": "'none'",
    "script-src": "'self'",
    "style-src": "'self'",
    "img-src": "'self'",
    "connect-src": "'self'",
    "base-uri": "'none'",
    "form-action": "'none'",
    "frame-ancestors": "'none'",
}
HERE = Path(__file__).parent


def _headers(policy: Mapping[str, str]) -> dict[str, str]:
    return {
        "content-security-policy": "; ".join(f"{name} {value}" for name, value in {**_BASE_POLICY, **policy}.items()),
        "x-content-type-options": "nosniff",
        "referrer-policy": "no-referrer",
        "cross-origin-opener-policy": "same-origin",
        "cache-control": "no-cache",  # revalidated, so that an upgrade never mixes old modules with new ones
    }


def page(html: str, policy: Mapping[str, str]) -> Response:
    return Response(html, headers=_headers(policy), media_type="text/html")


async def file(folder: StaticFiles, name: str, request: Request, page_name: str) -> Response:
    if not name:  # the page's relative URLs only work without the slash
        return Response(status_code=308, headers={"location": f"../{page_name}"})
    response = await folder.get_response(name, request.scope)
    response.headers.update(_headers({}))
    return response
