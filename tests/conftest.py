import gc
import os

import jax
import pytest

from tests import QUICK_FLAGS, kernels

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")

collect_ignore = ["assemble.py"]

SKIPS_LLVM = os.environ["XLA_FLAGS"] == QUICK_FLAGS and jax.default_backend() == "cpu"
jax.config.update("jax_disable_most_optimizations", SKIPS_LLVM)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(SKIPS_LLVM)  # For other processes.


def pytest_addoption(parser):
    parser.addoption(
        "--require-kernels", action="store_true", help="fail where a kernel test would be skipped"
    )


def _with_a_large_frame(function):
    return function()


# CPython keeps frames in 16 KiB chunks, and asks the system for one whenever a call crosses an
# edge, as JAX's deep stacks do all the time. A huge frame gets a chunk with room for all above it.
_with_a_large_frame.__code__ = _with_a_large_frame.__code__.replace(co_stacksize=2**17)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    pyfuncitem.obj = lambda **arguments: _with_a_large_frame(lambda: test(**arguments))
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test
        # What survives is mostly JAX's caches, which need not be searched again. But garbage would
        # be kept too, and could hold a GPU's memory.
        if jax.default_backend() == "cpu":
            gc.freeze()


@pytest.fixture
def optimised(monkeypatch):
    """Turns LLVM's optimiser on, for a test that runs for long or depends on the last bits."""
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", SKIPS_LLVM)


@pytest.fixture
def usual_promotion():
    """For models as users write them. The other tests are strict about dtypes and ranks."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def kernel_support(request):
    """For tests that trace a kernel, which needs a recent jax but no GPU."""
    if kernels.OBSTACLE:
        (pytest.fail if request.config.option.require_kernels else pytest.skip)(kernels.OBSTACLE)


@pytest.fixture
def mosaic(kernel_support):
    """Makes `implementation="mosaic"` run: on the GPU if there is one, else interpreted.

    A test that launches no kernel would only compare XLA with itself, so it fails.
    """
    if kernels.ON_HOPPER:
        yield "mosaic"
    else:
        with kernels.interpreted() as launches:
            yield "mosaic"
        assert launches, "no kernel ran"


@pytest.fixture(params=[None, "xla", "mosaic"])
def implementation(request):
    return request.getfixturevalue("mosaic") if request.param == "mosaic" else request.param


@pytest.fixture(params=["xla", "mosaic"])
def backend(request):
    """`implementation` without `None`, which only picks one of these."""
    return request.getfixturevalue("mosaic") if request.param == "mosaic" else request.param
