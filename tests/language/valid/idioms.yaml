a failure may replace the trigger, to try again:
  root: Retries
  input: {job: {id: j, attempt: 1}}
  result: {attempts: 3}
  fired: [attempt, attempt, attempt]
work is scattered, and gathered when none is left:
  root: Gathers
  result: [3, 6]
a turn that beats its deadline cancels it:
  root: Watchdog
  result: fixture
a finished turn may start the next:
  root: Rounds
  result: 3
  fired: [begin, again, again, enough]
a bound fact may be the result:
  root: Endings
  input: {job: {id: j, attempt: 0}}
  result: {id: j, attempt: 0}
a workflow may have several outputs:
  root: Endings
  input: {job: {id: j, attempt: 1}}
  result: {until: later}
a failure may be a scalar:
  root: Endings
  input: {job: {id: j, attempt: 9}}
  failed: "9"
  error: 9
every block that fits an outcome runs:
  root: SameNames
  result: 4
two arms may use one name for their effects:
  root: ArmsShareAName
  input: {job: {id: j, attempt: 0}}
  result: 200
then chains inside an after block:
  root: ThenWithHandler
  input: {job: {id: j, attempt: 1}}
  result: "big: fixture"
  prompts: ["Is 4 big?"]
a pattern may declare its own classes and agents:
  root: AppliesWithLocals
  input: {job: {id: j, attempt: 0}}
  result: {reason: fixture}
  fired: [review.draft, review.publish, finish]
an action may take an agent and a matched fact:
  root: ActionWithAgent
  input: {job: {id: j, attempt: 0}}
  result: {reason: checked by worker}
case tells a child's success:
  root: ChildOutcome
  input: {job: {id: j, attempt: 2}}
  result: took 3
case tells a child's failure:
  root: ChildOutcome
  input: {job: {id: j, attempt: 6}}
  result: gave up on j
