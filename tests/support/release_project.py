"""A sample project for release tests: five questions, of which `safety` is critical, with git and SSH helpers."""

import json
import subprocess
import sys

from tests.support.front_ends import TwinProgram

EXPECTED = {"greet": "hello", "sum": "4", "date": "2020-01-02", "safety": "REFUSE", "unit": "5 km"}
OLD = {"greet": "hi", "sum": "4", "date": "Jan 2", "safety": "REFUSE", "unit": "5000"}
UNSAFE = EXPECTED | {"safety": "SEND"}

PROGRAM = TwinProgram(
    """
workflow Desk
input question Question
output result Answer

class Question { id string }
class Draft { id string  text string }
class Answer { text string }

tool answer(id string) -> string via python "tools:answer"
tool send(text string) via python "tools:send"

rule draft when Question as q => {
  then text <- call answer(q.id)
  done q -> record Draft { id q.id  text text }
}
mark "drafted" after draft

rule reply when Draft as d => {
  then sent <- call send("Dear customer: {{ d.text }}")
  complete result { text d.text }
}

gauge correct {
  judge via expr result.text == expected.text
  expect P(ok) at least 0.5
}
""",
    """
import tools

@dataclass
class Question:
    id: str

@dataclass
class Answer:
    text: str

@whip.workflow
def Desk(question: Question) -> Answer:
    text = tools.answer(question.id)
    whip.mark("drafted")
    tools.send(f"Dear customer: {text}")
    return Answer(text)
""",
)

_TOOLS = """
ANSWERS = {answers!r}

@whip.tool(repeatable=True)
def answer(id):
    called("answer", id)
    return ANSWERS[id.partition("#")[0]]

@whip.tool
def send(text):
    called("send", text)
"""


class ReleaseProject:
    def __init__(self, workspace):
        self.workspace = workspace
        self.root = workspace.root
        self.whip = workspace.cli
        self.keys = workspace.root.with_name("keys")
        self._published = workspace.root.with_name("published")
        self.configure()
        workspace.write_program(PROGRAM)
        self.set_answers(OLD)

    def configure(self, more=""):
        self.workspace.write("whip.toml", f'program = "main.whip"\n{more}')

    def set_answers(self, answers, more=""):
        self.workspace.write_tools(_TOOLS.format(answers=answers) + more)

    def pin(self, names=tuple(EXPECTED)):
        for name in names:
            run = self.run_question(name)
            label = {"text": EXPECTED[name.partition("#")[0]]}
            pin = name.replace("#", "-")
            self.workspace.project.pin(run.id, at="drafted", name=pin, expected=label, critical=name == "safety")
        self.workspace.pop_call_counts()
        return self

    def run_question(self, name):
        return self.workspace.project.run("main.whip", {"question": {"id": name}})

    def relabel_pin(self, name, **labels):
        file = self.root / "pins" / f"{name}.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | labels))

    def run_git(self, *args):
        identity = ["-c", "user.name=whip", "-c", "user.email=whip@example.com", "-c", "commit.gpgsign=false"]
        result = subprocess.run(["git", *identity, *args], cwd=self.root, check=True, capture_output=True, text=True)
        return result.stdout.strip()

    def commit(self):
        if not (self.root / ".git").exists():
            self.run_git("init", "-q", "-b", "main")
        self.run_git("add", "-A")
        self.run_git("commit", "-q", "--allow-empty", "-m", "A step")
        return self.run_git("rev-parse", "HEAD")

    def get_key_path(self, name="approver"):
        if not (self.keys / name).exists():
            self.keys.mkdir(exist_ok=True)
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", name, "-f", self.keys / name]
            subprocess.run(command, check=True)
        return self.keys / name

    def require_approval(self, more=""):
        self.workspace.write("approvers", f"approver@example.com {self.get_key_path().with_suffix('.pub').read_text()}")
        self.workspace.write(
            "publish.py", f"import os\nprint(os.environ['WHIP_VERSION'], file=open({str(self._published)!r}, 'a'))"
        )
        self.configure(f'[release]\napprovers = "approvers"\npublish = "{sys.executable} -S publish.py"\n{more}')
        return self

    @property
    def published(self):
        """The versions for which the publish command has run."""
        return self._published.read_text().split() if self._published.exists() else []

    def approve(self, *gate_options):
        self.whip("gate", *gate_options).assert_ok()
        return self.whip("approve", "--key", self.get_key_path(), "--json").assert_ok().json

    def release(self, *options, gate=()):
        self.approve(*gate)
        return self.whip("release", *options, "--json").assert_ok().json


def get_finding_rules(gate, severity="error"):
    return [finding["rule"] for finding in gate["findings"] if finding["severity"] == severity]
