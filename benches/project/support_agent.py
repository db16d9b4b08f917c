"""The Pydantic AI agent of `benches.agent_overhead`, before a runtime wraps it."""

import os

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


def get_order(number: int) -> str:
    """Return the status of an order."""
    return f"order {number} has shipped"


def create_agent(tool, **options):
    provider = OpenAIProvider(base_url=os.environ["BENCH_MODEL_URL"], api_key="unused")
    model = OpenAIChatModel("gpt-4o-mini", provider=provider)
    return Agent(model, name="support", instructions="Answer questions about orders.", tools=[tool], **options)
