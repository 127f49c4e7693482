import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests import kernels
from tests.compare import assert_close
from tests.isl_reference import samples
from tests.test_isl_values import sliced

ARGS = (*samples(16, 3, 4, 9), np.float32(0.4))
gradients = functools.partial(jax.value_and_grad, argnums=range(4))


def mesh_of(axis_type):
    return jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu"))


def mean_of_local_losses(implementation):
    def local(*args):
        return jax.lax.pmean(sliced(*args, implementation=implementation), "batch")

    specs = (P("batch"), P("batch"), P(), P())
    return jax.shard_map(local, mesh=mesh_of(AxisType.Auto), in_specs=specs, out_specs=P())


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batch_gives_the_whole_loss(axis_type, implementation):
    sharded = jax.device_put(ARGS[:2], NamedSharding(mesh_of(axis_type), P("batch")))
    loss = jax.jit(gradients(functools.partial(sliced, implementation=implementation)))
    assert_close(loss(*sharded, *ARGS[2:]), gradients(sliced)(*ARGS))


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_shard_map_gives_local_losses(implementation):
    def halves(fake, real, *rest):
        return (sliced(fake[:8], real[:8], *rest) + sliced(fake[8:], real[8:], *rest)) / 2

    ours = jax.jit(gradients(mean_of_local_losses(implementation)))
    assert_close(ours(*ARGS), gradients(halves)(*ARGS))


def test_shard_map_runs_the_kernels(kernel_support):
    assert "mosaic_gpu" in kernels.lower_for_cuda(gradients(mean_of_local_losses("mosaic")), *ARGS)
