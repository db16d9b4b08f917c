"""Calls a model directly, without a program."""

import asyncio
from types import SimpleNamespace

from whip.config.models import parse_model_settings
from whip.effects.call import Call
from whip.effects.model.registry import ModelRegistry
from whip.history.effects import EffectRequest
from whip.schema.types import STRING, Choice, ClassType, FieldType


def build_class_type(name="", /, **fields):
    return ClassType(name, {key: FieldType(type) for key, type in fields.items()})


VERDICT = build_class_type("Verdict", priority=Choice(("urgent", "routine")), reason=STRING)
URGENT = {"priority": "urgent", "reason": "the site is down"}


class ModelClient:
    def __init__(self, server, api="openai", **settings):
        self.model = parse_model_settings("default", server.build_settings(api, **settings))
        self.models = ModelRegistry(SimpleNamespace(models={"default": self.model}))
        self.retries = []

    def build_call(self, request, returns):
        return Call("run", "key", request, returns, lambda attempt, reason: self.retries.append((attempt, reason)))

    async def acall_model(self, returns=STRING, prompt="Hello", **options):
        call = self.build_call(EffectRequest("schema.coerce", "f", prompt=prompt), returns)
        return await self.models.call_model(self.model, call, **options)

    def call_model(self, *args, **options):
        return asyncio.run(self.acall_model(*args, **options))

    def call_concurrently(self, count, **options):
        async def gather_calls():
            return await asyncio.gather(*(self.acall_model(**options) for _ in range(count)), return_exceptions=True)

        return asyncio.run(gather_calls())

    def run_agent_step(self, messages, tools=(), returns=None, **options):
        args = {"instructions": "Be brief.", "tools": [tool.name for tool in tools], "messages": messages}
        call = self.build_call(EffectRequest("agent.step", "clerk", args), returns)
        return asyncio.run(self.models.call_model(self.model, call, tools=tools, **options))
