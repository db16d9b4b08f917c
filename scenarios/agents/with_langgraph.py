"""A seating agent in LangChain, which runs it as a LangGraph graph."""

import airline
from langchain.agents import create_agent
from langchain.tools import tool
from langchain_openai import ChatOpenAI

import whip


@tool
@whip.tool(repeatable=True)
def find_seats(position: str) -> list[str]:
    """List the free seats at a position: window or aisle."""
    return airline.list_free_seats(position)


@tool
def change_seat(booking: str, seat: str) -> str:
    """Move a booking to a seat."""
    airline.save_seat(booking, seat)
    return f"moved to {seat}"


agent = create_agent(
    ChatOpenAI(model=airline.MODEL, base_url=airline.BASE_URL, api_key=airline.API_KEY),
    tools=[find_seats, change_seat],
    system_prompt="Move the passenger to a free seat. Be brief.",
)


@whip.workflow
def answer(message: str) -> str:
    return agent.invoke({"messages": [("user", message)]})["messages"][-1].text


@whip.gauge(answer, at_least=0.5)
def names_seat(record: dict) -> bool:
    return record["expected"]["seat"] in record["result"]
