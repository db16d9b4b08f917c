from support_agent import create_agent, get_order

import whip

agent = create_agent(get_order)


@whip.workflow
async def answer(question: str) -> str:
    return (await agent.run(question)).output
