"""/console. It is a client of the public API, and these routes only hand out its files."""

import html
import json

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import HTMLResponse
from starlette.staticfiles import StaticFiles

from threadgate.console import files
from threadgate.console.sign_in import ConsoleSignIn, origin_of
from threadgate.http.guards import public
from threadgate.http.routing import guarded_router
from threadgate.settings import Settings

# With no policy allowed, the browser refuses every way of turning a string into markup or code.
_NO_MARKUP = {"require-trusted-types-for": "'script'", "trusted-types": "'none'"}


def console_router(settings: Settings) -> APIRouter:
    router, sign_in = guarded_router("pages"), ConsoleSignIn(settings)
    template = (files.HERE / "console.html").read_text(encoding="utf-8")
    folder = StaticFiles(directory=files.HERE / "static")

    @router.get("/console", dependencies=[Depends(public)], response_class=HTMLResponse)
    async def console() -> Response:
        options = await sign_in.options()
        provider = {"connect-src": f"'self' {origin_of(options['token_url'])}"} if "token_url" in options else {}
        return files.page(template.replace("{sign_in}", html.escape(json.dumps(options))), _NO_MARKUP | provider)

    @router.get("/console/{name:path}", dependencies=[Depends(public)], response_class=Response)
    async def console_file(name: str, request: Request) -> Response:
        return await files.file(folder, name, request, "console")

    return router
