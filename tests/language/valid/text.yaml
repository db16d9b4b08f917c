strings mean what they say:
  input: {given: {name: "{{ g.n }}", tags: [a, é], n: 2, ratio: 0.5}}
  result:
    escapes: "tab\t quote\" slash\\ é 😀 / line\n"
    hashes: "# not a comment // nor this"
    long: "first\n  second \"quoted\"\n\nthird 3"
    tagged: "# Title"
    untagged: two words
    inserted: "<{{ g.n }}>"
    json: '["a","é"] {"a":1,"b":"x"}'
    scalars: 2 0.5 true null
    quoted: "true"
