"""Requests wait for their own grammars, and for nobody else's."""

from chitu.protocol.messages import Request
from chitu.protocol.step import StepResult
from chitu.scheduler.budget import UNUSED_GRAMMARS
from support.hashing import build


class Sim:
    """A grammar's text is the seconds that its masks take. It is compiled in one step."""

    def __init__(self, *grammars):
        self.scheduler, _, _ = build(max_reqs=16)
        self.kept, self.admitted, self.now = {}, {}, 0
        for number, grammar in enumerate(grammars):
            request = Request(id=number, prompt=[number], max_tokens=5, grammar=grammar)
            self.scheduler.add(request, 0)

    def step(self):
        """The requests that gained a token."""
        self.now += 1
        step = self.scheduler.schedule(self.now)
        self.kept = {n: source for n, source in (self.kept | step.grammars).items() if source}
        self.admitted |= {each.slot: each.request.grammar for each in step.new_requests}
        result = StepResult(
            tokens={slot: [7] for slot in step.slots},
            compiled={number: float(source) for number, source in step.grammars.items() if source},
            grammar_seconds={slot: float(self.admitted[slot] or 0) for slot in step.slots},
        )
        return {output.id for output in self.scheduler.update(result)}


def test_costly_masks_take_turns_while_the_rest_never_skip_a_step():
    sim = Sim(None, "0.001", *["0.08"] * 6)
    steps = []
    while not sim.scheduler.idle:
        steps.append(sim.step())
    assert steps[0] == {0} and all({0, 1} <= step for step in steps[1:5])
    assert max(len(step - {0, 1}) for step in steps) == 2  # a running one, and a newcomer
    assert set().union(*steps[:7]) == set(range(8))


def test_only_a_few_grammars_outlast_their_requests():
    sim = Sim(*(f"0.000{n}" for n in range(12)))
    sim.step()
    assert len(sim.kept) == 12
    while not sim.scheduler.idle:
        sim.step()
    sim.scheduler.add(Request(id=99, prompt=[1], max_tokens=1, grammar="0.00011"), sim.now)
    assert sim.step() == {99} and len(sim.kept) == UNUSED_GRAMMARS


def test_an_abort_calls_off_a_compilation():
    sim = Sim("0.1", None)
    first = sim.scheduler.schedule(0)
    sim.scheduler.remove(0)
    assert (first.grammars, sim.scheduler.schedule(1).grammars) == ({0: "0.1"}, {0: None})
