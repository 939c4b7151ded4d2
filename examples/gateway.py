"""A chat service on a saver built from a config.yaml.

    GATEWAY_CONFIG=examples/config.yaml uvicorn examples.gateway:create_app --factory

It has no authentication: put it behind your own.
"""

import json
import os
from contextlib import asynccontextmanager

from fastapi import FastAPI, Query, Request
from fastapi.responses import JSONResponse, StreamingResponse
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel

from delta_savers import CheckpointModeMismatchError, InputError, StorageError, ThreadConflictError, from_config

STATUS_CODES = {CheckpointModeMismatchError: 409, ThreadConflictError: 409, InputError: 422}


class Turn(BaseModel):
    message: str


def build_graph():
    """Put your agent here."""

    def echo(state: MessagesState):
        return {"messages": [AIMessage(f"You said: {state['messages'][-1].content}")]}

    return StateGraph(MessagesState).add_node(echo).add_edge(START, "echo").compile()


def thread(thread_id: str):
    return {"configurable": {"thread_id": thread_id}}


def messages(values):
    return [{"id": m.id, "type": m.type, "content": m.content} for m in values.get("messages", [])]


def create_app(config_path: str | None = None) -> FastAPI:
    saver = from_config(config_path or os.environ.get("GATEWAY_CONFIG", "config.yaml"))
    graph = saver.attach(build_graph())

    @asynccontextmanager
    async def lifespan(_app):
        async with saver:
            yield

    app = FastAPI(lifespan=lifespan)

    async def refused(_request: Request, error: Exception):
        return JSONResponse({"detail": str(error)}, STATUS_CODES[type(error)])

    for kind in STATUS_CODES:
        app.add_exception_handler(kind, refused)

    @app.get("/health")
    async def health():
        try:
            return {**await saver.ahealth(), "status": saver.status(), "stats": saver.stats()}
        except StorageError:
            return JSONResponse({"database": {"ok": False}}, 503)

    @app.get("/threads/{thread_id}/state")
    async def state(thread_id: str):
        return {"messages": messages((await graph.aget_state(thread(thread_id))).values)}

    @app.get("/threads/{thread_id}/history")
    async def history(thread_id: str, limit: int = Query(20, ge=1, le=1000)):
        return [
            {"checkpoint_id": snapshot.config["configurable"]["checkpoint_id"], "messages": messages(snapshot.values)}
            async for snapshot in graph.aget_state_history(thread(thread_id), limit=limit)
        ]

    @app.post("/threads/{thread_id}/runs")
    async def run(thread_id: str, turn: Turn):
        return {"messages": messages(await graph.ainvoke({"messages": [("user", turn.message)]}, thread(thread_id)))}

    @app.post("/threads/{thread_id}/runs/stream")
    async def stream(thread_id: str, turn: Turn):
        # Once a stream has begun its status is 200, so the gate has to be met before that.
        await graph.aget_state(thread(thread_id))

        async def events():
            updates = graph.astream({"messages": [("user", turn.message)]}, thread(thread_id), stream_mode="updates")
            async for update in updates:
                for node, values in update.items():
                    yield f"event: {node}\ndata: {json.dumps(messages(values))}\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    return app
