import jax
import numpy as np
import pytest

repeats_one_label = pytest.mark.filterwarnings("ignore:`labels` has shape ()")


def slow_except(cases, *quick):
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in cases]


def in_float64(function, *args):
    with jax.enable_x64():
        args = jax.tree.map(_widen, args)
        return jax.tree.map(np.asarray, jax.jit(function)(*args))


def in_a_scan(function):
    """The same function. Differentiating a scan once drops the custom derivatives inside it."""

    def scanned(x, *rest):
        results = jax.lax.map(lambda x: function(x, *rest), jax.numpy.asarray(x)[None])
        return jax.tree.map(lambda result: result[0], results)

    return scanned


def _widen(x):
    x = np.asarray(x)
    return x if x.dtype.kind in "biu" else x.astype(np.float64)


def assert_close(actual, expected, tolerance=1e-4, label=""):
    """Compares each array of a pytree in relative norm. NaN never passes."""
    leaves = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for index, (ours, truth) in enumerate(leaves):
        ours, truth = np.asarray(ours, np.float64), np.asarray(truth, np.float64)
        assert ours.shape == truth.shape
        error, size = np.linalg.norm(ours - truth), np.linalg.norm(truth)
        assert error <= tolerance * size, (
            f"{label} array {index} is off by {error:.3g} in {size:.3g}"
        )
