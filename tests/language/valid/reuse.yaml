a pattern from an included file is expanded at each use:
  root: Patterns
  input: {small: {n: 3}}
  result: 12
  fired: [first.work, second.work, finish]
an action keeps its bindings apart:
  root: Actions
  input: {small: {n: 3}}
  result: [6, 60, 6, 8, 200, 3]
