from chitu.protocol.messages import Pooling, Request
from chitu.protocol.step import StepResult
from chitu.scheduler.pooling import PoolingScheduler


def text(id_, length, priority=1):
    return Request(id=id_, prompt=[0] * length, max_tokens=0, pooling=Pooling(), priority=priority)


def run_step(scheduler):
    [step] = scheduler.schedule(5.0)
    return scheduler.update([StepResult(pooled=dict.fromkeys(step.slots, b"1234"))])


def steps_of(scheduler):
    steps = []
    while not scheduler.idle:
        steps.append([output.id for output in run_step(scheduler)])
    return steps


def test_a_step_has_whole_texts_within_its_limits_or_one_long_text():
    scheduler, lengths = PoolingScheduler(10, 3), [4, 4, 25, 1, 1, 1, 1, 9, 2]
    for i, length in enumerate(lengths):
        scheduler.add(text(i, length), 0.0)
    steps = steps_of(scheduler)
    assert sorted(i for step in steps for i in step) == list(range(len(lengths)))
    assert all(step == [2] or sum(lengths[i] for i in step) <= 10 for step in steps)
    assert max(map(len, steps)) == 3
    assert scheduler.load().prefilled_tokens == sum(lengths)


def test_a_query_does_not_wait_for_a_backlog_which_still_moves():
    scheduler = PoolingScheduler(10, 8)
    for i in range(100):
        scheduler.add(text(i, 10), 0.0)
    served = []
    for query in range(100, 104):
        scheduler.add(text(query, 10), 1.0)
        served += [output.id for _ in range(2) for output in run_step(scheduler)]
    assert served == [100, 0, 101, 1, 102, 2, 103, 3]


def test_higher_priorities_go_first():
    scheduler = PoolingScheduler(10, 1)
    for i, priority in enumerate([1, 3, 2]):
        scheduler.add(text(i, 5, priority), 0.0)
    assert steps_of(scheduler) == [[1], [2], [0]]


def test_aborted_texts_give_nothing_and_an_error_is_one_texts_alone():
    scheduler = PoolingScheduler(10, 8)
    for i in range(4):
        scheduler.add(text(i, 2), 2.0)
    scheduler.remove(3)
    [step] = scheduler.schedule(5.0)
    slots = {new.request.id: new.slot for new in step.new_requests}
    scheduler.remove(0)
    result = StepResult(pooled={slots[0]: b"0000", slots[1]: b"1111"}, errors={slots[2]: "NaN"})
    outputs = {(o.id, o.finish, o.pooled, o.error, o.queued) for o in scheduler.update([result])}
    assert outputs == {(1, "stop", b"1111", "", 3.0), (2, "error", b"", "NaN", 3.0)}
    assert scheduler.idle and scheduler.load().running == 0
