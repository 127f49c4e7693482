import jax
import pytest

from benchmarks import crps
from tests.compare import assert_close


@pytest.mark.parametrize("case", crps.cases(quick=True), ids=lambda case: case.name)
def test_jax_contenders_compute_the_same_loss(case):
    losses = [contender.loss for contender in case.contenders if contender.framework == "jax"]
    ours, *others = (jax.jit(jax.value_and_grad(loss))(*case.make_inputs()) for loss in losses)
    for theirs in others:
        assert_close(theirs, ours)
