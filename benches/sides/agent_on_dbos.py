from pathlib import Path

from dbos import DBOS
from pydantic_ai.durable_exec.dbos import DBOSDurability
from support_agent import create_agent, get_order

from benches.sides.on_dbos import Driver

agent = create_agent(DBOS.step()(get_order), capabilities=[DBOSDurability()])


@DBOS.workflow()
async def answer(question: str) -> str:
    return (await agent.run(question)).output


driver = Driver(Path.cwd())
