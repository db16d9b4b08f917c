"""A sample project with a noisy model step, whose prompt for one kind of item can be changed."""

import random

from tests.support.front_ends import TwinProgram
from tests.support.model_server import Completion

PROGRAM = TwinProgram(
    """
workflow Sort(item: Item) -> Label
class Item { text string  kind string }
class Label { verdict string }
rule rare when Item as i where i.kind == "rare" => {
  then verdict <- prompt "rare good: {{ i.text }}"
  complete result { verdict verdict }
}
rule common when Item as i where i.kind != "rare" => {
  then verdict <- prompt "common good: {{ i.text }}"
  complete result { verdict verdict }
}
gauge quality { judge via expr result.verdict == expected.verdict }
""",
    """
from tools import ask_model

@dataclass
class Item:
    text: str
    kind: str

@dataclass
class Label:
    verdict: str

@whip.workflow
def Sort(item: Item) -> Label:
    if item.kind == "rare":
        return Label(ask_model(f"rare good: {item.text}"))
    return Label(ask_model(f"common good: {item.text}"))
""",
)
MODEL_TOOL = """
from urllib.request import ProxyHandler, build_opener

@whip.tool(repeatable=True)
def ask_model(prompt, ctx: whip.Context):
    body = json.dumps({{"model": "mock", "messages": [{{"role": "user", "content": prompt}}]}}).encode()
    ctx.report_usage(input_tokens=1, output_tokens=1, spend=0)
    with build_opener(ProxyHandler({{}})).open("{url}/chat/completions", body) as response:
        return json.load(response)["choices"][0]["message"]["content"]
"""
PASS_RATES = {"rare good": 0.9, "rare reworded": 0.9, "rare bad": 0.1, "common good": 0.85}
AGAINST_MAIN = {"program": "new.whip", "baseline": "main.whip"}


class NoisyProject:
    """The model answers "right" with the probability that `pass_rates` gives for the start of the prompt."""

    def __init__(self, workspace, server):
        self.workspace, self.server = workspace, server
        self.pass_rates, self.random = dict(PASS_RATES), random.Random(0)
        server.answer = self._answer_request
        workspace.write("whip.toml", f'program = "main.whip"\n{server.format_toml("default")}')
        workspace.write_program(PROGRAM)
        if workspace.is_python:
            workspace.write_tools(MODEL_TOOL.format(url=server.base_url()))

    @property
    def project(self):
        return self.workspace.project

    def _answer_request(self, request):
        is_right = self.random.random() < self.pass_rates[request.prompt.partition(":")[0]]
        return Completion("right" if is_right else "wrong")

    def pin_items(self, kind, count, *, critical=False, is_labelled=True):
        items = [{"item": {"text": f"{kind} {critical} {index}", "kind": kind}} for index in range(count)]
        expected = {"verdict": "right"} if is_labelled else None
        for index, run in enumerate(self.project.run_many("main.whip", items)):
            self.project.pin(
                run.id, name=f"{'critical-' * critical}{kind}-{index}", expected=expected, critical=critical
            )
        self.pop_prompts()

    def pop_prompts(self):
        """Return the prompts that the model has received, and clear them."""
        prompts = [request.prompt for request in self.server.requests]
        self.server.requests.clear()
        return prompts

    def set_pass_rates(self, rate):
        self.pass_rates = dict.fromkeys(self.pass_rates, rate)
