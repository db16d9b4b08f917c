arithmetic binds as usual, and two ints divide to an int:
  root: Arithmetic
  result: {ints: [7, 9, 3, 5, 2, -6, 5, -3, 1], floats: [3.5, 1.5, 3.0, -0.25, 1000.0]}
and binds tighter than or, and both stop early:
  root: Logic
  result:
    "yes": [true, true, true, true, true, true, true, true, true, true, true, true, true, true, true]
    "no": [false, false, false, false, false, false]
in, count, empty and exists look into values:
  root: Collections
  input:
    d: {xs: [1, 2, 3], names: {a: Ann}, text: hello, some: "", book: {title: T, genre: Fiction, pages: 1},
      at: "2027-01-01T00:00:00Z", gap: 2m}
  result:
    "yes": [true, true, true, true, true, true, true, true, true, true, true, true, true, true, true, true, true, true, true, true]
    "no": [false, false, false, false, false, false]
    counts: [3, 1, 0, 1, 3]
    picked: Ann
a map gives the value under a key:
  root: Lookup
  input: {ask: {prices: {tea: 2}, key: tea}}
  result: 2
a missing key is an evaluation error:
  root: Lookup
  input: {ask: {prices: {tea: 2}, key: cake}}
  failed: there is no key "cake"
division by zero fails the run:
  root: Divide
  input: {ask: {a: 1, b: 0}}
  failed: division by zero
whole-number division rounds toward zero:
  root: Divide
  input: {ask: {a: -7, b: 2}}
  result: -3
a guard that cannot be evaluated fails the run:
  root: Guard
  failed: could not be evaluated
queries see the live facts, oldest first:
  root: Queries
  result:
    all: 3
    long: 2
    none: true
    any: true
    bare: true
    books: [{title: Z, genre: Fiction, pages: 300, note: null}, {title: M, genre: Fiction, pages: 100, note: null}]
    nested: 2
    text: 1 noted
queries count effects by kind and status, and an unknown kind counts zero:
  root: EffectQueries
  result: [2, 1, 1, 1, 0, 0, 0]
