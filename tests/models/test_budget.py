import asyncio
import random

import pytest

from tests.models.model_client import ModelClient
from tests.support.model_server import Completion, Disconnect, ErrorResponse, Truncated
from whip.effects.budget import Budget
from whip.errors import Paused, WhipError

PRICE = {"input": 1000, "output": 1000}  # The mock's 120 tokens cost $0.12.


def count_paused(results):
    return sum(isinstance(result, Paused) for result in results)


def test_concurrent_calls_stop_exactly_at_max_calls(server):
    budget = Budget(max_calls=5)
    assert count_paused(ModelClient(server).call_concurrently(20, budget=budget)) == 15
    assert len(server.requests) == budget.calls == budget.unpriced == 5


def test_retry_counts_toward_max_calls(server):
    server.answer = lambda request: ErrorResponse(500)
    with pytest.raises(Paused, match="--max-calls 2"):
        ModelClient(server, retries=9).call_model(budget=Budget(max_calls=2))
    assert len(server.requests) == 2


def test_max_spend_waits_for_calls_in_flight_before_pausing(server, api):
    budget = Budget(max_spend=2.0)
    results = ModelClient(server, api, price=PRICE, max_tokens=500).call_concurrently(30, budget=budget)
    assert budget.spend == pytest.approx(0.12 * len(server.requests))
    assert 1.5 < budget.spend <= 2.0
    assert count_paused(results) == 30 - len(server.requests)


def test_max_spend_is_not_exceeded_by_maximum_length_answers(server):
    server.answer = lambda request: Completion("a", usage=(len(request.prompt), request.body["max_tokens"]))
    budget = Budget(max_spend=3.0)
    assert count_paused(ModelClient(server, price=PRICE, max_tokens=1000).call_concurrently(10, budget=budget)) == 8
    assert budget.spend == pytest.approx(2.01)


def test_answer_truncated_by_max_spend_pauses_instead_of_failing(server):
    server.queue_replies(Truncated())
    with pytest.raises(Paused, match="whole answer"):
        ModelClient(server, price=PRICE).call_model(budget=Budget(max_spend=1.0))
    assert server.requests[0].body["max_tokens"] < 1000


@pytest.mark.parametrize("reply", [Completion("a", usage=None), Disconnect()])
def test_unknown_cost_counts_as_reserved_amount(server, reply):
    server.answer = lambda request: reply
    budget = Budget(max_spend=0.6)
    assert count_paused(ModelClient(server, price=PRICE, max_tokens=100).call_concurrently(5, budget=budget)) >= 3
    assert (len(server.requests), budget.spend, budget.unpriced) == (2, 0, 2)


def test_max_spend_rejects_unpriced_model_and_accepts_free_model(server):
    client, budget = ModelClient(server), Budget(max_spend=0)
    for attempt in (lambda: client.call_model(budget=budget), lambda: client.models.check_ready(client.model, budget)):
        with pytest.raises(WhipError, match="no known price") as caught:
            attempt()
        assert caught.value.exit_code == 2
    assert not server.requests
    assert ModelClient(server, price=0).call_model(budget=budget).value == "mock answer"


@pytest.mark.parametrize("cap", [{"max_calls": -1}, {"max_spend": -1}, {"max_spend": float("nan")}])
def test_negative_or_nan_cap_is_rejected(cap):
    with pytest.raises(WhipError, match="0 or more"):
        Budget(**cap)


@pytest.mark.parametrize("seed", range(20))
def test_random_costs_and_cancellations_never_exceed_cap_or_deadlock(seed):
    rng, budget, billed = random.Random(seed), Budget(max_calls=40, max_spend=10), []

    async def make_call():
        max_cost = rng.uniform(0.1, 2)
        async with budget.reserve_call(max_cost, max_cost / 2) as reservation:
            billed.append(cost := min(max_cost, reservation.amount) * rng.random())
            for _ in range(rng.randrange(5)):
                await asyncio.sleep(0)
            reservation.cost = cost

    async def run_calls():
        calls = [asyncio.create_task(make_call()) for _ in range(80)]
        for task in rng.sample(calls, 10):
            await asyncio.sleep(0)
            task.cancel()
        return await asyncio.gather(*calls, return_exceptions=True)

    assert count_paused(asyncio.run(run_calls())) > 0
    assert 0 < sum(billed) <= 10
    assert len(billed) == budget.calls <= 40
