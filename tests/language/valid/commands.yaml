a command is split first and filled in afterwards:
  root: Plain
  input: {word: {text: "a b; $(echo c) 'd'"}}
  result: {exit_code: 0, stdout: "[two words][a b; $(echo c) 'd']"}
with sends JSON, and stdout is decoded:
  root: Typed
  input: {row: {id: 1, name: é}}
  result: {id: 2, name: é}
each line becomes a fact:
  root: Stream
  input: {source: {text: "{\"id\":1,\"name\":\"a\"}\n{\"id\":2,\"name\":\"b\"}\n"}}
  result: [{id: 1, name: a}, {id: 2, name: b}]
each item of an array becomes a fact:
  root: Stream
  input: {source: {text: '[{"id":1,"name":"a"}, {"id":2,"name":"b"}]'}}
  result: [{id: 1, name: a}, {id: 2, name: b}]
one bad line and none becomes a fact:
  root: Stream
  input: {source: {text: "{\"id\":1,\"name\":\"a\"}\n{\"id\":\"two\"}\n"}}
  failed: invalid_output
  error: {kind: invalid_output, rows: 0}
a non-zero exit is a failure:
  root: Exits
  result: nonzero_exit 1
a command that is not allowed fails:
  root: Forbidden
  result: not_allowed
