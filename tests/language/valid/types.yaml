ints, names, literals, empty lists and lookups fit wider types, and an omitted optional is null:
  root: Conversions
  input: {source: {n: 2, who: alice, level: low, levels: {k: high}, key: k}}
  result: {ratio: 2.0, who: alice, name: bob, level: low, tags: [], looked: high, note: null, genre: Reference,
    inner: {a: 1, b: null}, counts: {x: 1, y: 2}}
a lookup that fills a literal union is checked at the commit:
  root: Conversions
  input: {source: {n: 2, who: alice, level: low, levels: {k: medium}, key: k}}
  failed: got "medium"
an AgentRef holds only its agents:
  root: Conversions
  input: {source: {n: 2, who: carol, level: low, levels: {}, key: k}}
  refused: got "carol"
a string is no int:
  root: Conversions
  input: {source: {n: "2", who: bob, level: low, levels: {}, key: k}}
  refused: expected an int
the first arm that matches a variant runs:
  root: Sums
  input: {submission: {review: {variant: Approved, score: 0.9}}}
  result: great 0.9
an arm whose condition is false is passed over:
  root: Sums
  input: {submission: {review: {variant: Approved, score: 0.5}}}
  result: fine 0.5
an arm binds its own payload:
  root: Sums
  input: {submission: {review: {variant: Rejected, reason: thin}}}
  result: "no: thin"
a variant may have no payload:
  root: Sums
  input: {submission: {review: {variant: Blocked}}}
  result: blocked
variants are objects, and plain enums are strings:
  root: BuildsSums
  result: {reviews: [{variant: Approved, score: 1.0}, {variant: Blocked}], genres: [Fiction, Reference]}
the fixture gives the first variant:
  root: AsksForSum
  result: 0.0
a conditional field is read in its arm:
  root: Conditional
  input: {change: {kind: deploy, region: eu}}
  result: eu
a conditional field may be absent under another value:
  root: Conditional
  input: {change: {kind: undo}}
  result: nowhere
a conditional field is required under its value:
  root: Conditional
  input: {change: {kind: deploy}}
  refused: required when kind is "deploy"
case takes enums, bools, optionals and literals:
  root: Cases
  input: {given: {genre: Fiction, flag: true, owner: {name: ann}, size: m}}
  result: [{text: fiction}, {text: "on"}, {text: ann}, {text: medium and on}]
case falls to None and to the wildcard:
  root: Cases
  input: {given: {genre: Reference, flag: false, size: m}}
  result: [{text: reference}, {text: "off"}, {text: nobody}, {text: other}]
a guard may read an optional that it has shown to exist:
  root: Narrowing
  input: {issue: {owner: {name: ann}}}
  result: owned
an absent optional equals null:
  root: Narrowing
  input: {issue: {}}
  result: free
a class may hold itself:
  root: Tree
  input: {root: {name: a, children: [{name: b, children: [{name: c, children: []}]}]}}
  result: c
a contract may be a scalar:
  root: Scalars
  input: {n: 1, label: x}
  result: 0.9
