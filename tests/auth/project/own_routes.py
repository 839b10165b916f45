from typing import Annotated

from fastapi import FastAPI, Request

from threadgate.dependencies import Permission, ThreadAccess, requires

app = FastAPI()


@app.get("/summary/{thread_id}")
async def summary(access: Annotated[ThreadAccess, requires(Permission.READ)], request: Request):
    return {"owner": access.owner_id, "asked_by": request.user.identity}
