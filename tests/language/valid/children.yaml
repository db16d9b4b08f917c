the root is the workflow that no other invokes, and a milestone comes before the outcome:
  input: {order: {item: tea, quantity: 2}}
  result: {total: 6, notes: [text: at 50]}
a child's failure fields win a clash:
  input: {order: {item: tea, quantity: -1}}
  failed: no tea
  error: {reason: no tea, code: 7, kind: mine}
any workflow may be the root:
  root: Pricer
  input: {request: {item: tea, quantity: 5}}
  result: {total: 15}
