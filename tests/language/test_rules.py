"""Type checking and lowering of rule statements."""

import pytest

from tests.language.checking import compile_text, get_codes, run_program
from whip.history.effects import Failure

HEAD = """
workflow W(job: Job) -> string
class Job { n int  note string?  kind "a" | "b"  extra string when kind is "a" }
class Note { text string }
agent writer  agent editor
signal go.ahead { by string }
tool next(n int) -> int via python "m:next"
tool half(x float, note string?) -> float via python "m:half"
"""
JOB = {"job": {"n": 1, "note": "hi", "kind": "a", "extra": "more"}}


def build_program(body, declarations="", where="true"):
    return f"{HEAD} {declarations} rule r when Job as j where {where} => {{ {body} }}"


def respond_to_effect(request):
    if request.kind == "agent.step":
        return {"content": f"from {request.target}", "calls": [], "value": None}
    return Failure("tool_error", "too big") if request.args["n"] > 100 else request.args["n"] + 1


def run_rule(*parts, **options):
    state = run_program(build_program(*parts, **options), JOB, respond_to_effect)
    assert state.status == "completed", state.end
    return state.result


def collect_requests(*parts):
    requests = []
    run_program(build_program(*parts), JOB, lambda request: requests.append(request) or Failure("tool_error", "stop"))
    return requests


def test_non_nested_after_sees_bindings_of_request():
    body = """
    after second succeeds as b { complete result "{{ a }} {{ first }} {{ b }}" }
    call next(j.n) as first
    after first succeeds as a { call next(a) as second }
    """

    assert run_rule(body) == "2 2 3"


@pytest.mark.parametrize(("subject", "expected"), [("j.n == 1", "11"), ("j.n == 2", "21")])
def test_after_handles_request_from_any_arm(subject, expected):
    body = f"""
    case {subject} {{ true => {{ call next(10) as x }}  false => {{ call next(20) as x }} }}
    after x succeeds {{ complete result "{{{{ x }}}}" }}
    """

    assert run_rule(body) == expected


def test_retry_can_reuse_failed_effect_name():
    body = """
    call next(500) as x
    after x fails { call next(5) as x  after x succeeds { complete result "{{ x }}" } }
    """

    assert run_rule(body) == "6"


def test_then_failure_is_handled_in_same_block():
    assert run_rule("then x <- call next(500)  after x fails as f { complete result f.reason }") == "too big"


def test_cancel_works_from_non_enclosing_block():
    body = """
    call next(1) as x
    case true { _ => { wait go.ahead as signal } }
    after x succeeds { cancel signal }
    after signal cancelled as c { complete result c.kind }
    """

    assert run_rule(body) == "cancelled"


def test_case_binding_captures_value_at_match():
    body = """
    record Note { text "one" }
    case count(Note) == 0 { true as none => { then x <- call next(1)  complete result "{{ none }}" }  false => { } }
    """

    assert run_rule(body) == "true"


@pytest.mark.parametrize(
    ("where", "body"),
    [
        ("exists j.note", "complete result j.note"),
        ("j.n > 0 and j.note != null", "complete result j.note"),
        ("not empty(j.note)", "complete result j.note"),
        ("true", "case j.note { Some as note => { complete result note }  None => { } }"),
        ("true", "case j.note { None => { }  _ => { complete result j.note } }"),
        ("true", 'case j.kind { "a" where exists j.note => { complete result j.note }  _ => { } }'),
    ],
)
def test_null_check_narrows_optional(where, body):
    assert run_rule(body, where=where) == "hi"


@pytest.mark.parametrize(
    "body",
    [
        'case j.kind { "a" => { complete result j.extra }  "b" => { } }',
        'case j.kind { "b" => { }  _ => { then x <- call next(1)  complete result j.extra } }',
        'case j.kind { "a" where j.extra != "" => { show(j) }  _ => { } }',
    ],
)
def test_conditional_field_is_readable_in_matching_arm(body):
    assert run_rule(body, "action show(job Job) { complete result job.extra }" * ("show" in body)) == "more"


def test_bound_variant_has_fields_and_is_assignable_to_enum():
    declarations = """
    enum Review { Approved { score float }  Blocked }  class Kept { review Review }
    table kept as Kept [ { review Approved { score 1 } } ]
    action show(review Review, score float) { complete result "{{ review }} {{ score }}" }
    """
    body = "case collect(Kept)[0].review { Approved as a => { show(a, a.score) }  Blocked => { } }"

    assert run_rule(body, declarations) == '{"variant":"Approved","score":1.0} 1.0'


def test_action_calls_have_separate_bindings():
    declarations = """
    action step(n int) { call next(n) as x  after x succeeds as j { record Note { text "{{ n }}:{{ j }}" } } }
    rule end when Note where count(Note) == 2 => { complete result "{{ collect(Note) }}" }
    """

    assert run_rule("step(j.n)  step(j.n + 9)", declarations) == '[{"text":"1:2"},{"text":"10:11"}]'


def test_action_cannot_read_caller_bindings():
    assert get_codes(build_program("peek()", 'action peek() { complete result "{{ j.n }}" }')) == ["unknown-name"]


def test_then_in_action_delays_caller_statements():
    declarations = 'action step() { then x <- call next(1)  record Note { text "{{ x }}" } }'

    assert run_rule("step()  then y <- call next(2)  complete result collect(Note)[0].text", declarations) == "2"


def test_action_can_consume_fact_argument():
    state = run_program(build_program('close(j)  complete result ""', "action close(job Job) { done job }"), JOB)

    assert not state.live_facts


def test_int_argument_converts_to_float_parameter():
    assert run_rule("halve(j.n)", 'action halve(x float) { complete result "{{ x / 2 }}" }') == "0.5"


def test_trailing_optional_argument_defaults_to_null():
    assert collect_requests('then x <- call half(j.n)  complete result ""')[0].args == {"x": 1.0, "note": None}


@pytest.mark.parametrize(
    ("clause", "expected_agents"),
    [("editor completed turn", ["editor"]), ("fact agent.turn.completed", ["writer", "editor"])],
)
def test_agent_turn_records_fact(clause, expected_agents):
    declarations = f"rule hear when {clause} as turn => {{ record Note {{ text turn.agent }} }}"
    state = run_program(
        "@service" + build_program('tell writer "a"  tell editor "b"', declarations), JOB, respond_to_effect
    )

    assert [fact.value["text"] for fact in state.live_facts.values() if fact.name == "Note"] == expected_agents


@pytest.mark.parametrize(
    ("command", "argv"),
    [
        ("""printf '%s and' "a {{ j.note }}"x '' b\\ c""", ["printf", "%s and", "a hix", "", "b c"]),
        ("""echo {{ "x; 'y z" }} # $HOME""", ["echo", "x; 'y z", "#", "$HOME"]),
        ("""sh -c 'echo "$1"' sh {{ j.n }}""", ["sh", "-c", 'echo "$1"', "sh", "1"]),
        ("bash -e run.sh {{ j.n }}", ["bash", "-e", "run.sh", "1"]),
        ("grep -c sh {{ j.n }}", ["grep", "-c", "sh", "1"]),
    ],
)
def test_command_is_split_before_interpolation(command, argv):
    assert collect_requests(f'then x <- exec """{command}"""  complete result ""')[0].args["argv"] == argv


@pytest.mark.parametrize(
    "command",
    [
        "sh -c {{ j.n }}",
        "/usr/bin/zsh -xc 'a {{ j.n }}'",
        "bash -c -- 'a {{ j.n }}'",
        "bash --norc -o errexit -c 'a {{ j.n }}'",
        "sudo -u app dash -c 'a {{ j.n }}'",
        "fish --command='a {{ j.n }}'",
        "sh {{ j.n }}",
        "sh -{{ j.n }} x",
    ],
)
def test_interpolation_in_shell_script_is_rejected(command):
    assert get_codes(build_program(f'then x <- exec """{command}"""  complete result ""')) == ["shell-injection"]


def test_output_format_describes_return_type():
    declarations = """
    enum Review { Approved { by Note? }  Blocked }
    coerce ask() -> { job Job  reviews Review[]  scores map<float> } "{{ ctx.output_format }}"
    """

    assert collect_requests('then x <- coerce ask()  complete result ""', declarations)[0].prompt.splitlines() == [
        'Answer in JSON of this shape: {"job": Job, "reviews": [Review, ...], "scores": {any key: float, ...}}',
        'Job is {"n": int, "note": string or null, "kind": "a" or "b", "extra": string if "kind" is "a", else null}',
        'Review is {"variant": "Approved", "by": Note or null} or {"variant": "Blocked"}',
        'Note is {"text": string}',
    ]


def test_effect_slots_are_stable_under_unrelated_edit():
    def get_slots(body):
        (rule,) = compile_text(build_program(body + ' after x succeeds { complete result "" }')).get_root().rules
        return [statement.slot for statement in rule.body if hasattr(statement, "effect")]

    assert get_slots("call next(1)  call next(2)  call next(3) as x") == ["next", "next~2", "x"]
    assert get_slots('tell writer "a"  call next(1)  call next(2)  call next(3) as x') == [
        "writer",
        "next",
        "next~2",
        "x",
    ]


@pytest.mark.parametrize(
    "body",
    [
        'case j.kind { "a" => { then x <- call next(1) }  "b" => { complete result "" } }',
        'timer 1s as pause  after pause succeeds { complete result "" }',
        "wait go.ahead as go  after go succeeds { complete result go.by }",
        'call next(1) as x timeout 1s  after x completes { complete result "" }',
        'then x <- call next(1)  done j -> record Job from j { n x }  complete result ""',
        'record Job from j { n 2 }  complete result ""',
    ],
)
def test_valid_rule_has_no_warnings(body):
    assert compile_text(build_program(body)).warnings == ()


def test_request_and_ending_in_separate_case_statements_warn():
    body = """
    case j.kind { "a" => { timer 1s }  _ => { } }
    case j.n > 1 { true => { complete result "" }  _ => { } }
    """

    assert get_codes(build_program(body), "warning") == ["effect-in-ending"]


def test_external_tag_suppresses_never_triggered_warning():
    declarations = "rule listen when Note as n => { complete result n.text }"

    assert get_codes(build_program("", declarations), "warning") == ["never-triggered"]
    assert get_codes(build_program("", "@external " + declarations), "warning") == []


def test_command_recording_trigger_class_is_rejected():
    assert get_codes("@service" + build_program('then jobs <- exec "list" -> each Job')) == ["feeds-itself"]


def test_variant_named_none_does_not_cover_null():
    declarations = "enum Risk { None  High }  class Rated { risk Risk? }"
    body = 'case collect(Rated)[0].risk { None => { }  High => { } %s }  complete result ""'

    assert get_codes(build_program(body % "", declarations)) == ["not-exhaustive"]
    assert get_codes(build_program(body % "null => { }", declarations)) == []
