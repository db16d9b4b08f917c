"""Writes one application for any of the frameworks, and mocks a model that follows the plan in its instructions."""

import json
from textwrap import dedent

from tests.support.model_server import Completion

OFFLINE_ENVIRONMENT = {
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
}

_COMMON = """
import asyncio, json, os, sys
from dataclasses import dataclass, field
import whip
from tools import called, gate

def plan(*steps, style="plain"):
    return json.dumps({"steps": steps, "style": style})
"""

ADAPTERS = {
    "pydantic_ai": """
from pydantic_ai import Agent, RunContext as Context, Tool as tool
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

MODEL = OpenAIChatModel("mock", provider=OpenAIProvider(base_url=BASE_URL, api_key="none"))

def build_agent(instructions, tools=(), **options):
    return Agent(MODEL, instructions=instructions, tools=tools, **options)

def get_context(ctx):
    return ctx.deps

def ask_sync(agent, text):
    return agent.run_sync(text).output

async def ask(agent, text, context=None):
    return (await agent.run(text, deps=context)).output

async def ask_streaming(agent, text):
    async with agent.run_stream(text) as result:
        return "".join([delta async for delta in result.stream_text(delta=True)])
""",
    "openai_agents": """
from agents import Agent, OpenAIResponsesModel, Runner, RunContextWrapper as Context, function_tool as tool
from openai import AsyncOpenAI

MODEL = OpenAIResponsesModel("mock", AsyncOpenAI(base_url=BASE_URL, api_key="none"))

def build_agent(instructions, tools=(), name="agent", **options):
    return Agent(name=name, model=MODEL, instructions=instructions, tools=list(tools), **options)

def get_context(ctx):
    return ctx.context

def ask_sync(agent, text):
    return Runner.run_sync(agent, text).final_output

async def ask(agent, text, context=None):
    return (await Runner.run(agent, text, context=context)).final_output

async def ask_streaming(agent, text):
    events = [event async for event in Runner.run_streamed(agent, text).stream_events()]
    data = [event.data for event in events if event.type == "raw_response_event"]
    return "".join(event.delta for event in data if event.type == "response.output_text.delta")
""",
    "langchain": """
from langchain.agents import create_agent
from langchain.tools import ToolRuntime as Context, tool
from langchain_openai import ChatOpenAI

MODEL = ChatOpenAI(model="mock", base_url=BASE_URL, api_key="none")

def build_agent(instructions, tools=(), **options):
    return create_agent(MODEL, list(tools), system_prompt=instructions, **options)

def get_context(ctx):
    return ctx.context

def ask_sync(agent, text):
    return agent.invoke({"messages": [("user", text)]})["messages"][-1].text

async def ask(agent, text, context=None):
    return (await agent.ainvoke({"messages": [("user", text)]}, context=context))["messages"][-1].text

async def ask_streaming(agent, text):
    chunks = agent.astream({"messages": [("user", text)]}, stream_mode="messages")
    return "".join([chunk.text async for chunk, metadata in chunks if metadata["langgraph_node"] == "model"])
""",
}


def write_app(workspace, framework, base_url, code, name="app.py"):
    """Write `code` after the imports and helper functions for `framework`."""
    workspace.write_tools("")
    return workspace.write(name, f"{_COMMON}\nBASE_URL = {base_url!r}\n{ADAPTERS[framework]}{dedent(code)}")


def get_plan(request):
    body = request.body
    return json.loads(body["instructions"] if request.is_responses_api else body["messages"][0]["content"])


def follow_plan(request):
    """Make the plan's next call, with the user's text for "$". At the end, return the style and the tool results."""
    plan, body = get_plan(request), request.body
    if request.is_responses_api:
        calls = [item for item in body["input"] if item.get("type") == "function_call"]
    else:
        calls = [call["function"] for message in body["messages"] for call in message.get("tool_calls") or ()]
    done_count = sum(call["name"] in dict(plan["steps"]) for call in calls)
    if done_count < len(plan["steps"]):
        name, arguments = plan["steps"][done_count]
        return Completion(calls=[(name, {key: request.prompt if v == "$" else v for key, v in arguments.items()})])
    return f"{plan['style']}: {', '.join(map(_get_text, request.tool_results))}"


def _get_text(content):
    return content if isinstance(content, str) else "".join(part["text"] for part in content)
