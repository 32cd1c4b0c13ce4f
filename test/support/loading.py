"""A checkpoint's matrices as chitu opens them, with no engine around them."""

import random

from torch.testing import assert_close

from chitu.checkpoint import architecture_at_hand
from chitu.compat.translation import config_for
from chitu.distributed.group import Ranks
from chitu.engine.model import imagine_model, open_model
from chitu.models.builder import BuildContext
from chitu.ops.reference import Ops


def opened(folder, **overrides):
    return open_model(BuildContext(Ops(), config_for(str(folder), **overrides), Ranks()))


def imagined(folder, **overrides):
    """From its config alone, as for `chitu plan`."""
    target = BuildContext(Ops(), config_for(str(folder), **overrides), Ranks())
    return imagine_model(architecture_at_hand(target.settings), target)


def encodings(model):
    return {matrix.name: source.encoding for matrix, source in model.weights.matrices.items()}


def rounding_of_inputs(model):
    """The dtypes that its low-bit matrices' inputs come to on a CPU."""
    low_bit = ((m, s.encoding) for m, s in model.weights.matrices.items() if s.encoding.low_bit)
    return {model.precision.coarsest(*each) for each in low_bit}


def check_any_part(model, weights):
    """Each matrix whole, and with its edges cut off at random."""
    rng = random.Random(0)
    for matrix, source in model.weights.matrices.items():
        cut = [range(rng.randrange(n // 3), n - rng.randrange(n // 3)) for n in source.shape]
        for rows, columns in (map(range, source.shape), cut):
            part = source.part(rows, columns).floats(slice(0, len(rows)))
            assert_close(part, weights[matrix.name][rows][:, columns], atol=1e-6, rtol=1e-6)


def check_imitation(folder):
    """Random weights are held just as the real ones are, and are the noise that they should be."""
    noise = imagined(folder)
    assert encodings(noise) == encodings(opened(folder))
    for source in noise.weights.matrices.values():
        outputs, inputs = source.shape
        values = source.floats(slice(0, outputs)) * inputs**0.5
        assert abs(values.mean()) < 0.15 and 0.85 < values.std() < 1.3
