"""Personal data reaches a pin only on request, and a redacted pin gives the verdict of the original."""

import json
import re
import shutil

import pytest

from tests.support.front_ends import TwinProgram
from tests.support.model_server import ModelServer
from whip.history.ids import compute_input_hash, compute_short_hash, encode_canonical

PROGRAM = TwinProgram(
    """
class Contact { name string  email string  phone string }
class Ticket  { id string  text string  contact Contact }
class Note    { text string }
class Account { tier string  card string }
class Reply   { tier string  body string }

workflow Desk(ticket: Ticket) -> Reply {
  tool lookup(email string) -> Account via python "tools:lookup"
  tool send(phone string, body string) via python "tools:send"
  class Draft { body string  email string  phone string }

  rule draft when Ticket as t => {
    then body <- invoke Writer { note { text "{{ t.contact.name }}, {{ t.contact.phone }}: {{ t.text }}" } }
    done t -> record Draft { body body  email t.contact.email  phone t.contact.phone }
  }
  mark "drafted" after draft
  rule reply when Draft as d => {
    then account <- call lookup(d.email)
    then sent <- call send(d.phone, d.body)
    complete result { tier account.tier  body d.body }
  }
  gauge gold { judge via expr result.tier == "gold"  expect P(ok) at least 0.5 }
}
workflow Writer(note: Note) -> string {
  rule write when Note as n => { then body <- prompt "Answer {{ n.text }}"  complete result body }
}
""",
    """
from tools import lookup, send

@dataclass
class Contact:
    name: str
    email: str
    phone: str

@dataclass
class Ticket:
    id: str
    text: str
    contact: Contact

@dataclass
class Reply:
    tier: str
    body: str

@whip.workflow
def Desk(ticket: Ticket) -> Reply:
    d = ticket.contact
    body = Writer(f"{d.name}, {d.phone}: {ticket.text}")
    whip.mark("drafted")
    account = lookup(d.email)
    send(d.phone, body)
    return Reply(account["tier"], body)

@whip.workflow
def Writer(note: str) -> str:
    return write_answer(f"Answer {note}")

@whip.tool(repeatable=True)
def write_answer(prompt: str) -> str:
    return prompt.upper()
""",
)
TOOLS = """
@whip.tool(repeatable=True)
def lookup(email: str) -> dict:
    called("lookup", email)
    if not email.lower().endswith("@shop.test"):
        raise KeyError(email)
    return {"tier": "basic" if "user0" in email else "gold", "card": "5555 5555 5555 4444"}

@whip.tool
def send(phone: str, body: str) -> None:
    called("send")

def find_names(text):
    return [name for name in ["Priya"] if name in text]
"""
PLANTED = re.compile(r"shop\.test|555.?267\d|4111.?1111|5555.?4444|WEST", re.IGNORECASE)


def build_ticket(number):
    text = "Order 4155550000 of 2027-01-09 on 4111 1111 1111 1111, refund GB82 WEST 1234 5698 7654 32. Priya knows."
    contact = {"name": "Ann Lee", "email": f"user{number}@shop.test", "phone": f"415555267{number}"}
    return {"id": f"T-{number}", "text": text, "contact": contact}


@pytest.fixture
def whip(workspace):
    with ModelServer(lambda request: request.prompt.upper()) as server:
        workspace.write("whip.toml", f'program = "main.whip"\n{server.format_toml()}\n[redaction]\n')
        workspace.write_program(PROGRAM)
        workspace.write_tools(TOOLS)
        workspace.project.run(None, build_ticket(1), root="Desk")
        workspace.pop_call_counts()
        yield workspace.cli


def read_pins(workspace, pattern="*.json"):
    return "".join(path.read_text() for path in sorted((workspace.root / "pins").glob(pattern)))


def configure_redaction(workspace, text):
    workspace.write("whip.toml", (workspace.root / "whip.toml").read_text() + text)


@pytest.mark.both_front_ends
def test_pin_refuses_personal_data_and_names_fields_and_choices(whip, workspace):
    for selection in ("last", "--all"):
        error = whip("pin", selection, "--as", "case").assert_exit_code(2).err
        for expected in ("contact.email (email address)", "contact.phone (phone number)", "text (IBAN)"):
            assert f"input.ticket.{expected}" in error
        assert all(part in error for part in ("lookup.card (payment card)", "--redact", "--keep-personal-data"))
        assert (PLANTED.search(error), read_pins(workspace)) == (None, "")
    whip("pin", "last", "--as", "case", "--keep-personal-data").assert_ok()
    assert "user1@shop.test" in read_pins(workspace)


@pytest.mark.slow
@pytest.mark.both_front_ends(quick=True)
def test_redacted_corpus_leaks_nothing_and_gives_same_verdict(whip, workspace):
    workspace.project.run_many(None, [build_ticket(number) for number in (0, 2, 3)], root="Desk")
    whip("pin", "at", "drafted", "--all", "--as", "case", "--keep-personal-data").assert_ok()
    original = whip("settle", "gold", "--json").json
    workspace.delete_store()
    shutil.rmtree(workspace.root / "pins")

    workspace.project.run_many(None, [build_ticket(number) for number in range(4)], root="Desk")
    workspace.pop_call_counts()
    label = {"reply_to": "USER1@shop.test"}
    result = whip("pin", "at", "drafted", "--all", "--as", "case", "--redact", "--expect", label).assert_ok()
    assert (result.err, workspace.calls) == ("", [])
    redacted = whip("settle", "gold", "--json").json
    for settlement in (original, redacted):
        assert [settlement[key] for key in ("verdict", "n", "passed")] == [original["verdict"], 4, 3]
    outputs = whip("suppose", "--all", "--from-start").assert_ok().out + whip("gate", "--out", "gate").out
    assert workspace.calls == []
    pins = read_pins(workspace)
    files = "".join(path.read_text() for path in (workspace.root / "gate").iterdir())
    assert PLANTED.findall(pins + files + outputs) == []
    assert "Order 4155550000 of 2027-01-09" in pins
    assert len({address.lower() for address in re.findall(r"\w+@\w+\.example", pins, re.IGNORECASE)}) == 4
    whip("verify").assert_ok()


def test_redacted_pin_has_no_hash_of_real_values(whip, workspace):
    ticket = build_ticket(2)
    run = workspace.project.run(None, ticket, root="Desk", key="user2@shop.test").id
    for _ in range(2):
        whip("pin", "--all", "--as", "case", "--redact").assert_ok()
    pins = read_pins(workspace) + " ".join(pin.scenario for pin in workspace.project.pins())
    fact_id = compute_short_hash(encode_canonical(("Ticket", ticket)))
    assert fact_id in repr(workspace.project.log(run))
    assert [text for text in (fact_id, compute_input_hash({"ticket": ticket}), run[4:16]) if text in pins] == []
    assert len(workspace.project.pins()) == 2


@pytest.mark.parametrize(
    ("file", "old", "new"), [("main.whip", "lookup(d.email)", 'lookup("{{ d.email }} ")'), ("tools.py", "basic", "low")]
)
def test_request_with_surrogate_blocks_without_recorded_answer(whip, workspace, file, old, new):
    whip("pin", "last", "at", "drafted", "--as", "case", "--redact").assert_ok()
    workspace.edit_file(file, old, new)
    assert "contains a surrogate" in whip("suppose", "case").assert_exit_code(3).out
    assert workspace.calls == []


@pytest.mark.both_front_ends
def test_field_paths_and_function_add_personal_data(whip, workspace):
    configure_redaction(workspace, 'mode = "redact"\nfields = ["contact.name"]\nfunction = "tools:find_names"\n')
    whip("pin", "last", "--as", "case").assert_ok()
    pins = read_pins(workspace)
    assert re.findall("ann lee|priya", pins, re.IGNORECASE) + PLANTED.findall(pins) == []
    assert re.search(r'"name":"[A-Z][a-z]{2} [A-Z][a-z]{2}"', pins)


@pytest.mark.both_front_ends
def test_redact_converts_existing_pins_once_in_fresh_clone(whip, workspace):
    whip("pin", "last", "at", "drafted", "--as", "case", "--keep-personal-data", "--tag", "t").assert_ok()
    workspace.delete_store()
    assert whip("redact", "--json").assert_ok().json == {"pins": ["case"], "unchanged": 0, "failed": {}, "warnings": []}
    converted = read_pins(workspace)
    assert (PLANTED.findall(converted), json.loads(converted)["tags"]) == ([], ["t"])
    assert whip("redact", "--json").assert_ok().json["unchanged"] == 1
    assert read_pins(workspace) == converted


def test_pin_that_does_not_replay_with_surrogates_is_refused(whip, workspace):
    workspace.edit_file("main.whip", "when Draft as d", 'when Draft as d where d.phone != "4155552672"')
    workspace.project.run(None, build_ticket(2), root="Desk")
    error = whip("pin", "--all", "--as", "case", "--redact").assert_exit_code(2).err
    assert "cannot be redacted: with surrogates, its request to `lookup` is not the recorded one" in error
    assert read_pins(workspace) == ""


@pytest.mark.both_front_ends
@pytest.mark.sqlite
def test_label_and_forget_find_redacted_pin_by_real_value(whip, workspace):
    whip("pin", "last", "--as", "case", "--redact").assert_ok()
    whip("prune", "--older-than", "0s", "--apply").assert_ok()
    workspace.write("labels.csv", "contact.email,note\nuser1@shop.test,ring +1 415 555 2671\n")
    assert whip("label", "labels.csv", "--key", "contact.email", "--json").assert_ok().json["pins"] == 1
    assert "ring +1 415" in read_pins(workspace) and not PLANTED.search(read_pins(workspace))
    for match in ("contact.email=User1@shop.test", "contact.phone=4155552671"):
        assert whip("forget", match, "--json").assert_ok().json["pins"] == ["case"]
    assert whip("forget", "contact.email=user2@shop.test", "--json").assert_ok().json["pins"] == []
    workspace.delete_store()
    assert "another key" in whip("forget", "contact.email=user1@shop.test", "--apply").assert_exit_code(3).out


@pytest.mark.slow
@pytest.mark.both_front_ends
def test_key_shaped_text_is_refused_even_if_personal_data_is_kept(whip, workspace):
    key = "sk-" + "a1B2c3D4" * 4
    workspace.project.run(None, build_ticket(2) | {"text": f"my key is {key}"}, root="Desk")
    error = whip("pin", "last", "--as", "case", "--keep-personal-data").assert_exit_code(2).err
    assert "input.ticket.text (key)" in error and key not in error
    whip("pin", "last", "--as", "case", "--redact").assert_ok()
    assert key.lower() not in read_pins(workspace).lower()
