an AgentRef chooses who is told:
  root: Routes
  result: [{title: check, by: reviewer, summary: fixture}]
  facts: {Task: []}
a rule waits for an agent to have capacity:
  root: Capacity
  status: waiting
  facts: {Began: [{n: 1, busy: 0}, {n: 2, busy: 0}, {n: 3, busy: 0}]}
each turn is a fact of its own:
  root: Turns
  status: waiting
a turn may be asked for a type:
  root: TypedTurn
  result: {steps: 0, risk: low}
  facts: {Kept: [turn: {agent: writer, summary: fixture}]}
