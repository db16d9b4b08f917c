layout and the order of declarations mean nothing:
  input: {q: {n: 2}}
  result: {n: 4, tag: x}
