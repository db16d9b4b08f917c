a service in the tall style comes to rest with its assertions true:
  status: waiting
  fired: [routeByPoet, routeByPoet, routeByPoet, writePoem, writePoem]
  prompts: ["Review this poem in Sami: fixture\n\nLabels: [\"short\",\"rhymed\"]", "Review this poem in Zulu: fixture\n\nLabels: []"]
