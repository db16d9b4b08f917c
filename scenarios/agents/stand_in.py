"""A rule-based mock of the agents' model, so that the example needs no key: uvicorn stand_in:app --port 8089"""

import json
import re

from fastapi import FastAPI

app = FastAPI()


@app.post("/v1/chat/completions")
def create_completion(body: dict) -> dict:
    message = {"role": "assistant", **build_next_message(body["messages"])}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    return {"id": "reply", "object": "chat.completion", "created": 1, "model": body["model"], "choices": [choice]}


def build_next_message(messages: list[dict]) -> dict:
    instructions, request = messages[0]["content"], messages[1]["content"]
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if not results:
        return build_call("find_seats", position="aisle" if "aisle" in request else "window")
    seat = re.search(r"\d+[A-F]", results[0])[0]
    if len(results) == 1:
        return build_call("change_seat", booking=re.search(r"B-\d+", request)[0], seat=seat)
    return {"content": f"Your seat is {seat}." if "Name the seat" in instructions else "Done."}


def build_call(name: str, **arguments: str) -> dict:
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"id": f"call_{name}", "type": "function", "function": function}]}
