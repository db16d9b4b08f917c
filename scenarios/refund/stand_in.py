"""A rule-based mock of the agent's model, so that the example needs no key: uvicorn stand_in:app --port 8089"""

import json
import re

from fastapi import FastAPI

app = FastAPI()


@app.post("/v1/chat/completions")
def create_completion(body: dict) -> dict:
    return {"choices": [{"message": build_next_message(body["messages"]), "finish_reason": "stop"}]}


def build_next_message(messages: list[dict]) -> dict:
    order = json.loads(re.search(r"Order: (.*)", messages[1]["content"])[1])
    if messages[-1]["role"] != "tool":
        function = {"name": "policy", "arguments": json.dumps({"category": order["category"]})}
        return {"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": function}]}
    policy = messages[-1]["content"]
    percent, days = map(int, re.findall(r"\d+", policy) or (0, 0))
    cents = order["paid_cents"] * percent // 100 if order["days_ago"] <= days else 0
    return {"role": "assistant", "content": json.dumps({"cents": cents, "note": policy})}
