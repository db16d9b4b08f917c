each signal is a fact of its own, even if equal to another:
  root: Listens
  signals:
    - deploy.finished: {service: api, ok: true}
    - deploy.finished: {service: api, ok: true}
    - deploy.finished: {service: db, ok: false}
  status: waiting
  facts: {Deployed: [{service: api, nth: 0}, {service: api, nth: 1}]}
a run that waits for a signal rests:
  root: Approval
  status: waiting
wait gives the signal:
  root: Approval
  signals: [review.decision: {approved: false}]
  result: refused
signals that came early are taken in order, each once:
  root: Early
  signals:
    - review.decision: {approved: true}
    - review.decision: {approved: false}
    - deploy.finished: {service: api, ok: true}
  result: [true, false]
a signal to no run fails:
  root: Notifies
  input: {peer: {id: ins_nobody}}
  result: undeliverable
