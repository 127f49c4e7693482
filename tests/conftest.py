import jax
import pytest

from tests import kernels

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")


def pytest_addoption(parser):
    parser.addoption(
        "--require-kernels", action="store_true", help="fail where a kernel test would be skipped"
    )


@pytest.fixture
def kernel_support(request):
    """For tests that trace a kernel, which needs a recent jax but no GPU."""
    if kernels.OBSTACLE:
        (pytest.fail if request.config.option.require_kernels else pytest.skip)(kernels.OBSTACLE)


@pytest.fixture
def mosaic(kernel_support):
    """Makes `implementation="mosaic"` run: on the GPU if there is one, else interpreted."""
    if kernels.ON_HOPPER:
        yield "mosaic"
    else:
        with kernels.interpreted():
            yield "mosaic"


@pytest.fixture(params=[None, "xla", "mosaic"])
def implementation(request):
    return request.getfixturevalue("mosaic") if request.param == "mosaic" else request.param
