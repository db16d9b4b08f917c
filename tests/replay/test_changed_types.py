"""A recorded outcome that does not match an edited result type."""

PROGRAM = """
workflow Pay
input order Order
output result string
class Order { id string }
class Payment { reference string }
tool pay(id string) -> Payment via python "tools:pay"
rule go when Order as o => { then payment <- call pay(o.id)  complete result payment.reference }
"""


def test_blocked_case_names_call_and_mismatched_field(workspace):
    workspace.write_tools("@whip.tool\ndef pay(id):\n    called('pay')\n    return {'reference': 'r'}")
    run = workspace.project.run(workspace.write_program(PROGRAM), {"id": "o-1"})
    workspace.project.pin(run.id, name="case")
    edited = workspace.write_variant("reference string", "reference string  cents int")

    output = workspace.cli("suppose", "case", "--program", edited).assert_exit_code(3).out

    assert 'pay(id "o-1") is held' in output
    assert "the recorded answer does not match the declared type: cents: missing; expected int" in output
    assert workspace.pop_call_counts() == {"pay": 1}
