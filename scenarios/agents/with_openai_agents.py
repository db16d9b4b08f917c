"""A seating agent in the OpenAI Agents SDK."""

import airline
from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI

import whip


@function_tool
@whip.tool(repeatable=True)
def find_seats(position: str) -> list[str]:
    """List the free seats at a position: window or aisle."""
    return airline.list_free_seats(position)


@function_tool
def change_seat(booking: str, seat: str) -> str:
    """Move a booking to a seat."""
    airline.save_seat(booking, seat)
    return f"moved to {seat}"


agent = Agent(
    name="seating",
    model=OpenAIChatCompletionsModel(airline.MODEL, AsyncOpenAI(base_url=airline.BASE_URL, api_key=airline.API_KEY)),
    instructions="Move the passenger to a free seat. Be brief.",
    tools=[find_seats, change_seat],
)


@whip.workflow
async def answer(message: str) -> str:
    return (await Runner.run(agent, message, run_config=RunConfig(tracing_disabled=True))).final_output


@whip.gauge(answer, at_least=0.5)
def names_seat(record: dict) -> bool:
    return record["expected"]["seat"] in record["result"]
