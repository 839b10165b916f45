"""/docs: Swagger UI, with nothing loaded from elsewhere."""

from fastapi import Depends, Request, Response
from fastapi.responses import HTMLResponse
from starlette.staticfiles import StaticFiles

from threadgate.console import files
from threadgate.http.guards import public
from threadgate.http.routing import guarded_router

router = guarded_router("pages")
_PAGE = (files.HERE / "reference.html").read_text(encoding="utf-8")
_FOLDER = StaticFiles(directory=files.HERE / "reference_static", packages=[("fastapi_offline", "static")])


@router.get("/docs", dependencies=[Depends(public)], response_class=HTMLResponse)
async def reference() -> Response:
    return files.page(_PAGE, {"img-src": "'self' data:"})


@router.get("/docs/{name:path}", dependencies=[Depends(public)], response_class=Response)
async def reference_file(name: str, request: Request) -> Response:
    return await files.file(_FOLDER, name, request, "docs")
