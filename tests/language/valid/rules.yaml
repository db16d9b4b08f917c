recording a live fact again changes nothing:
  root: SetOfFacts
  result: 3
  fired: [again, see, see, see, finish]
a fact recorded after it was consumed is new to every rule:
  root: Revived
  result: 3
  fired: [see, take, put_back, see, take, put_back, see, finish]
the earliest rule goes first, then the oldest facts:
  root: Order
  result: [{n: 3}, {n: 30}, {n: 1}, {n: 10}, {n: 2}, {n: 20}]
a join fires once for each combination:
  root: Join
  result: [{a: 1, b: 2}, {a: 1, b: 3}, {a: 2, b: 3}]
matching looks again after each commit:
  root: LooksAgain
  result: [{n: 1}]
a guard on a query is tried again when the facts change:
  root: GuardWaits
  result: 2
  fired: [work, work, finish]
a firing keeps its bindings, and consuming what is gone does nothing:
  root: KeepsBindings
  result: 63
  fired: [slow, thief]
an invalid value commits nothing and fails the run:
  root: Atomic
  input: {ask: {levels: {x: medium}}}
  failed: got "medium"
  facts: {Item: [], Level: []}
nothing fires after the end, and what is pending is cancelled:
  root: Ends
  result: 1
  facts: {Item: [{n: 1}], Seen: []}
  effects: [timer.wait cancelled]
fail ends the run with its value:
  root: Fails
  input: {item: {n: -1}}
  failed: negative
  error: {reason: negative, code: -1}
from copies the shared fields, and the braces win:
  root: CopiesShared
  result: [{b: x, c: false, d: 1, e: null}]
a run that only commits is stopped, and its loop is named:
  root: Spins
  failed: "over 400 commits with no signal or timer in between; the rules that loop: `spin`"
a run that only calls models is stopped:
  root: Chatters
  failed: "over 20 model calls with no signal or timer in between; the rules that loop: `chat`"
assertions are checked at rest:
  root: Asserts
  status: waiting
  false_assertions: [exists(Item where n == 1)]
