values cross by shape:
  root: Shapes
  result: {n: 16}
each may invoke children:
  root: Fan
  result: [1, 4, 9]
a child may time out:
  root: Impatient
  result: gave up
a parent waits for its child:
  root: Patient
  status: waiting
a child's failure that nothing handles fails its parent:
  root: Careless
  failed: out of order
a private workflow may still be the root:
  root: Alone
  result: 1
with several candidates the root must be named:
  refused: --root
