an input that is no class is matched by its name:
  root: ScalarInput
  input: {n: 1, words: [a, b]}
  result: 2 a
times compare by the moment, whatever their offsets:
  root: TimeArithmetic
  input: {span: {from: "2020-01-01T01:00:00+01:00", to: "2020-01-01T00:00:00Z"}}
  result: true 0s 2020-01-01T01:30:00Z
an int that fills a float divides as one:
  root: IntAsFloat
  result: 3.5
in a query, a field and a binding may share a name:
  root: FieldBesideBinding
  result: 1
limit bounds how many run at once:
  root: Bounded
  result: [1, 1, 1]
a failure waits for a block that has yet to be reached:
  root: HandledLater
  result: handled
an action is inlined, so its then delays what follows the call:
  root: ThenInAction
  result: [text: inside, text: after the call]
a milestone in the child's last commit still comes before its outcome:
  root: LastWord
  result: 1
