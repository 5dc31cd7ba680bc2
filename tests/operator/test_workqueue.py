import asyncio
from contextlib import asynccontextmanager

from envshard_operator.workqueue import Key, Outcome, WorkQueue

A, B, C = (Key("team", name) for name in "abc")


@asynccontextmanager
async def working(resync=3600):
    """A queue and its calls: a key, and a future for the outcome."""
    calls = asyncio.Queue()

    async def reconcile(key):
        outcome = asyncio.get_running_loop().create_future()
        calls.put_nowait((key, outcome))
        return await outcome

    queue = WorkQueue(reconcile, resync)
    async with asyncio.TaskGroup() as group:
        worker = group.create_task(queue.work())
        yield queue, calls.get
        worker.cancel()


def test_events_during_a_reconcile_cause_one_more_and_never_a_second_at_once():
    async def scenario():
        async with working() as (queue, next_call):
            queue.add(A)
            _, first = await next_call()
            for key in (A, A, B):
                queue.add(key)
            assert (await next_call())[0] == B
            first.set_result(Outcome.DONE)
            key, second = await next_call()
            assert key == A
            queue.add(C)
            second.set_result(Outcome.DONE)
            assert (await next_call())[0] == C

    asyncio.run(scenario())


def test_a_failed_reconcile_is_tried_again_before_the_resync():
    async def scenario():
        async with working() as (queue, next_call):
            queue.add(A)
            (await next_call())[1].set_exception(OSError())
            assert (await next_call())[0] == A

    asyncio.run(scenario())


def test_a_set_comes_back_by_itself_until_it_is_gone():
    async def scenario():
        async with working(resync=0) as (queue, next_call):
            queue.add(A)
            queue.add(B)
            (await next_call())[1].set_result(Outcome.GONE)
            for _ in range(3):
                key, outcome = await next_call()
                assert key == B
                outcome.set_result(Outcome.DONE)

    asyncio.run(scenario())


def test_no_number_of_sets_that_hang_holds_up_another():
    async def scenario():
        async with working() as (queue, next_call):
            keys = [*(Key("team", str(number)) for number in range(500)), A]
            for key in keys:
                queue.add(key)
            assert [(await next_call())[0] for _ in keys] == keys

    asyncio.run(scenario())
