after succeeds binds the value, and so does the effect's name:
  root: Outcomes
  input: {number: {n: 4}}
  result: 8 8
after fails binds the failure's fields:
  root: Outcomes
  input: {number: {n: -4}}
  result: tool_error ValueError true true true true
completes sees a success:
  root: Completes
  input: {number: {n: 4}}
  result: completed 8
completes sees a failure:
  root: Completes
  input: {number: {n: -4}}
  result: failed tool_error
a failure that nothing handles fails the run:
  root: Unhandled
  input: {number: {n: -4}}
  failed: -4 is negative
a service notes a failure and goes on:
  root: Serves
  status: waiting
  diagnostics: [tool_error]
  facts: {Note: [{text: "4"}]}
a result of the wrong type is a failure:
  root: WrongResult
  result: invalid_output
a timeout has its own block:
  root: TimesOut
  result: timeout
fails does not handle a timeout:
  root: FailsIsNotTimeout
  failed: timed out after 5ms
a cancellation is no failure, and cancelling what has settled does nothing:
  root: Cancels
  result: [{text: cancelled}]
  effects: [tool.call cancelled, tool.call cancelled, tool.call completed]
a block beside its request sees the bindings of the request:
  root: Beside
  result: 204
a block runs for an effect that settled before it was reached:
  root: BothOfTwo
  result: 24
then takes the rest of its own block:
  root: ThenInArm
  input: {number: {n: 2}}
  result: 8
an arm that does not run requests nothing:
  root: ThenInArm
  input: {number: {n: 11}}
  result: 11
  effects: []
each keeps the order of its list:
  root: Each
  input: {ask: {waits: [30, 1, 15]}}
  result: [60, 2, 30]
each over nothing gives nothing:
  root: Each
  input: {ask: {waits: []}}
  result: []
the first failure fails an each, and the rest never run:
  root: EachFails
  result: ValueError
  effects: [each failed, tool.call completed, tool.call failed]
prompt gives a string, and decide its inline type:
  root: Models
  result: {text: fixture, ok: true, n: 0, mood: Calm, size: s, many: [fixture, fixture]}
  prompts: [Say something., "Is fixture fine?", Spell a, Spell b]
a time that has passed rings at once:
  root: Timers
  input: {plan: {at: "2001-01-01T00:00:00Z", gap: 1ms}}
  result: rang
a run with a distant timer waits:
  root: Timers
  input: {plan: {at: "2001-01-01T00:00:00Z", gap: 7d}}
  status: waiting
