any word may name a field or a binding:
  input:
    job: {done: true, source: s, prompt: p, at: "2027-01-01T00:00:00+02:00", agent: me, kind: b, count: 1, empty: false,
      collect: [x, y], timeout: 30s, as: "1", rule: "2", record: "3", from: "4", exists: true, where: "5",
      in: 1, not: 2, and: 3, or: 4, when: 5}
  result: {done: true, source: s, prompt: p, at: "2027-01-01T00:00:00+02:00", agent: me, kind: b, count: 3, sum: 30, others: 12345 30s}
