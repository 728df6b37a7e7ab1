"""Serves tools over HTTP. From this folder: uvicorn --factory fastapi_app:make_app"""

from contextlib import asynccontextmanager
from typing import Any

import anyio
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

import cavetrio


def make_app(entry: str = "tools.py") -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI):
        async with cavetrio.open_sandbox(entry) as box:
            yield {"box": box}

    app = FastAPI(lifespan=lifespan)

    @app.post("/tools/{name}")
    async def call_tool(name: str, params: dict[str, Any], request: Request):
        # FastAPI lets a handler run on after its client has gone, so watch for that beside the call.
        async with anyio.create_task_group() as group:
            group.start_soon(cancel_on_disconnect, request, group.cancel_scope)
            try:
                return {"value": (await request.state.box.call(name, params)).value}
            except cavetrio.SandboxError as error:
                status = 400 if isinstance(error, cavetrio.CallRefused | cavetrio.ToolFailed) else 500
                return JSONResponse({"code": error.code, "message": error.message}, status)
            finally:
                group.cancel_scope.cancel()
        return Response(status_code=499)  # for the access log: nobody is left to read it

    return app


async def cancel_on_disconnect(request: Request, scope: anyio.CancelScope) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
