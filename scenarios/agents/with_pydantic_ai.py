"""A seating agent in Pydantic AI."""

import airline
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import whip

agent = Agent(
    OpenAIChatModel(airline.MODEL, provider=OpenAIProvider(base_url=airline.BASE_URL, api_key=airline.API_KEY)),
    instructions="Move the passenger to a free seat. Be brief.",
)


@agent.tool_plain
@whip.tool(repeatable=True)
def find_seats(position: str) -> list[str]:
    """List the free seats at a position: window or aisle."""
    return airline.list_free_seats(position)


@agent.tool_plain
def change_seat(booking: str, seat: str) -> str:
    """Move a booking to a seat."""
    airline.save_seat(booking, seat)
    return f"moved to {seat}"


@whip.workflow
async def answer(message: str) -> str:
    return (await agent.run(message)).output


@whip.gauge(answer, at_least=0.5)
def names_seat(record: dict) -> bool:
    return record["expected"]["seat"] in record["result"]
