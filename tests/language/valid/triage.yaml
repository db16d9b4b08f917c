a ticket is looked up, classified and answered:
  input: {ticket: {id: P-1, text: "{{ plan }} is down"}}
  result: {priority: urgent, body: fixture}
  fired: [triage, respond]
  facts: {Ticket: [], Assessment: [{id: P-1, text: "{{ plan }} is down", priority: urgent}]}
  prompts: ["Plan: pro\n  Text: {{ plan }} is down", "Answer this urgent ticket: {{ plan }} is down"]
a class is closed:
  input: {ticket: {id: P-1, text: x, extra: 1}}
  refused: "ticket.extra: not a field of Ticket"
a field is required:
  input: {ticket: {id: P-1}}
  refused: "ticket.text: missing"
