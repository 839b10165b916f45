"""What a team writes by hand, to compare with: a JWT, an ownership row and the stock saver.

It has no run records, no fence and no approvals. It reads the gateway's variables for its database and tokens.
"""

import os
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import jwt
import orjson
from fastapi import Depends, FastAPI, Header, HTTPException, Response
from fastapi.responses import StreamingResponse
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool
from pydantic import BaseModel

from benchmarks.project import graphs

_CONNECTION = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
pool = AsyncConnectionPool(os.environ["THREADGATE_DATABASE_URL"], kwargs=_CONNECTION, min_size=10, open=False)
served: dict[str, Any] = {}


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with pool:
        saver = AsyncPostgresSaver(pool)
        await saver.setup()
        await query("CREATE TABLE owners (thread_id text PRIMARY KEY, owner text NOT NULL)")
        for name in ("chat", "nested_chat", "tokens", "notebook"):
            served[name] = getattr(graphs, name).builder.compile(saver)
        yield


app = FastAPI(lifespan=lifespan)


class Run(BaseModel):
    assistant_id: str
    input: Any
    stream_mode: list[str] = []


async def query(statement: str, *params: str) -> int:
    async with pool.connection() as conn:
        return (await conn.execute(statement.encode(), params)).rowcount


async def user(authorization: Annotated[str, Header()]) -> str:
    token, audience = authorization.removeprefix("Bearer "), os.environ["THREADGATE_JWT_AUDIENCE"]
    claims = jwt.decode(token, os.environ["THREADGATE_JWT_SECRET"], ["HS256"], audience=audience)
    return f"{claims['tenant_id']}/{claims['sub']}"


async def owned(thread_id: str, owner: Annotated[str, Depends(user)]) -> dict[str, Any]:
    if not await query("SELECT FROM owners WHERE thread_id = %s AND owner = %s", thread_id, owner):
        raise HTTPException(404)
    return {"configurable": {"thread_id": thread_id}}


Config = Annotated[dict[str, Any], Depends(owned)]


def encoded(value: Any) -> bytes:
    return orjson.dumps(value, default=BaseModel.model_dump)


@app.post("/threads")
async def create_thread(owner: Annotated[str, Depends(user)]) -> dict[str, str]:
    thread_id = str(uuid.uuid4())
    await query("INSERT INTO owners VALUES (%s, %s)", thread_id, owner)
    return {"thread_id": thread_id}


@app.post("/threads/{thread_id}/runs/wait")
async def wait(run: Run, config: Config) -> Response:
    return Response(encoded(await served[run.assistant_id].ainvoke(run.input, config)), media_type="application/json")


@app.post("/threads/{thread_id}/runs/stream")
async def stream(run: Run, config: Config) -> Response:
    async def events() -> AsyncIterator[bytes]:
        modes = [mode.removesuffix("-tuple") for mode in run.stream_mode]
        async for mode, data in served[run.assistant_id].astream(run.input, config, stream_mode=modes):
            yield b"event: %b\ndata: %b\n\n" % (mode.encode(), encoded(data))

    return StreamingResponse(events(), media_type="text/event-stream")
