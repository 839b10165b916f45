from typing import Annotated

from fastapi import FastAPI, Request
from langgraph_sdk import get_client
from langgraph_sdk.cache import cache_get

from threadgate.dependencies import Permission, ThreadAccess, requires

app = FastAPI()


@app.get("/cached/{key}")
async def cached(key: str):
    return await cache_get(key)


@app.post("/run/{graph}")
async def run(graph: str, request: Request):
    return [part.data async for part in get_client().runs.stream(None, graph, input=await request.json())][-1]


@app.get("/summary/{thread_id}")
async def summary(access: Annotated[ThreadAccess, requires(Permission.READ)], request: Request):
    return {"owner": access.owner_id, "asked_by": request.user.identity, "scopes": request.auth.scopes}
