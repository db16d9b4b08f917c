"""The refund workflow behind a web service: uvicorn app:app"""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import shop
from fastapi import FastAPI, HTTPException
from fastapi.responses import JSONResponse
from pydantic import BaseModel, StringConstraints

import whip

project = whip.Project(Path(__file__).parent)


@asynccontextmanager
async def lifespan(app: FastAPI):
    # The worker fires rules and timers, and recovers the runs of crashed processes.
    async with project, project.worker():
        yield


app = FastAPI(lifespan=lifespan)

# whip also accepts an id prefix or `last`, which would expose another customer's refund.
RunId = Annotated[str, StringConstraints(pattern=r"^ins_[0-9a-f]{16}$")]


class Request(BaseModel):
    order: str
    reason: str


class Decision(BaseModel):
    approved: bool
    by: str


@app.exception_handler(whip.WhipError)
def handle_error(_, error: whip.WhipError) -> JSONResponse:
    return JSONResponse({"detail": error.message}, 400 if error.exit_code == 2 else 503)


@app.post("/refunds", status_code=202)
async def request_refund(request: Request) -> dict:
    if request.order not in shop.ORDERS:
        raise HTTPException(404, "there is no such order")
    # The idempotency key allows one run per order, so repeated requests cannot refund it twice.
    run = await project.astart("refund.whip", request, key=f"refund {request.order}")
    return {"run": run.id}


@app.get("/refunds/{run}")
async def show_refund(run: RunId) -> dict:
    status = await project.astatus(run)
    return {"run": status.id, "status": status.status, "result": status.result}


@app.get("/approvals")
def list_open_approvals() -> list[dict]:
    waiting = {run.id for run in project.runs(status="waiting")}
    return [row for row in shop.query("SELECT run, order_id, cents, note FROM approvals") if row["run"] in waiting]


@app.post("/refunds/{run}/decision", status_code=202)
async def submit_decision(run: RunId, decision: Decision) -> dict:
    # A `wait` also takes a signal that came early, which here would approve an amount that nobody has seen.
    if not await asyncio.to_thread(shop.query, "SELECT 1 FROM approvals WHERE run = ?", run):
        raise HTTPException(404, "no approval was asked for this run")
    # The idempotency key discards every decision after the first.
    return {"counted": await project.asignal(run, "refund.decision", decision, key="decision")}
