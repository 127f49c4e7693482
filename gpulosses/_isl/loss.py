"""The public losses of the ISL family, and its differentiable histogram."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Real

from gpulosses._core.devices import AxisName, differs_across
from gpulosses._core.dispatch import IMPLEMENTATIONS, Implementation
from gpulosses._core.inputs import as_count, as_positive_scalar, check_option
from gpulosses._core.numerics import poison
from gpulosses._isl import arguments
from gpulosses._isl.divergences import Divergence, DivergenceName, distances_by
from gpulosses._isl.histograms import HISTOGRAMS, Histogram, sliced_histograms
from gpulosses._isl.pooled import pooled_histograms

Histograms = Callable[[Array, Array, Array | None], Float[Array, "directions bins"]]

_USE_SLICED = "use `sliced_invariant_statistical_loss`"


def rank_histogram(
    fake: Real[ArrayLike, "N K"],
    real: Real[ArrayLike, " N"],
    *,
    temperature: Real[ArrayLike, ""] | None = None,
    histogram: Histogram = "exact",
    dither_key: PRNGKeyArray | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Float[Array, " K+1"]:
    """The differentiable histogram of each real sample's rank among its K fakes.

    Fake k lies below real sample n with probability `p = sigmoid((real[n] - fake[n, k]) / τ)`.
    Bin j is the share of real samples that have j fakes below them.

    Args:
        fake: K generated values for each real one.
        real: the data.
        temperature: τ, a positive scalar in the units of the data. `None` takes a tenth of the
            geometric mean of `|real - fake|`, with its gradient stopped.
        histogram: `"exact"` spreads a sample over the bins by the Poisson-binomial law of its
            `p`. `"rbf"`, the form of ISL's authors, by `exp(-(Σp - j)² / (2 · 0.1²))`.
        dither_key: adds τ times logistic noise to the real samples. They are then as blurred as
            the fakes, so equal laws give a uniform exact histogram at any temperature. Pass a new
            key at each step.
        axis_name: inside `jax.shard_map`, the axis of devices among which the real samples are
            shared out. The result is that of all the samples. Give every device the same keys.
        implementation: `"mosaic"` for the GPU kernels, `"xla"` for plain JAX, or `None` for the
            fastest that can run. `jax.jvp` needs `"xla"`.

    Returns:
        K + 1 weights that sum to 1.

    Examples:
        >>> import jax.numpy as jnp, gpulosses
        >>> fake, real = jnp.array([[1, 2, 3], [1, 2, 3]]), jnp.array([0.0, 2.5])
        >>> print(gpulosses.rank_histogram(fake, real, temperature=0.01).round(3))
        [0.5 0.  0.5 0. ]
    """
    fake, real = arguments.scalar_samples(fake, real, _USE_SLICED)
    histograms = _paired(temperature, dither_key, histogram, axis_name, implementation)
    return histograms(fake, real, None)[0]


def invariant_statistical_loss(
    fake: Real[ArrayLike, "N K"],
    real: Real[ArrayLike, " N"],
    *,
    temperature: Real[ArrayLike, ""] | None = None,
    histogram: Histogram = "exact",
    divergence: DivergenceName | Divergence = "l2",
    dither_key: PRNGKeyArray | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Float[Array, ""]:
    """The distance of `rank_histogram` from uniform, which it is if both samples share a law.

    Args:
        fake: K generated values for each real one.
        real: the data.
        temperature: as in `rank_histogram`.
        histogram: as in `rank_histogram`.
        divergence: with q the histogram and u = 1 / (K + 1), `"l2"` is `Σ(q - u)²`, `"l1"` is
            `Σ|q - u|`, `"kl"` is `Σ q log(q / u)`, `"js"` is the Jensen-Shannon divergence in
            nats and `"hellinger"` is `Σ(√q - √u)² / 2`. Or a function from q to a scalar.
        dither_key: as in `rank_histogram`.
        axis_name: as in `rank_histogram`.
        implementation: as in `rank_histogram`.

    Examples:
        >>> import jax.numpy as jnp, gpulosses
        >>> fake, real = jnp.array([[1, 2, 3], [1, 2, 3]]), jnp.array([0.0, 2.5])
        >>> print(f"{gpulosses.invariant_statistical_loss(fake, real, temperature=0.01):.3f}")
        0.250
    """
    fake, real = arguments.scalar_samples(fake, real, _USE_SLICED)
    histograms = _paired(temperature, dither_key, histogram, axis_name, implementation)
    return _loss(histograms, fake, real, None, divergence, None, axis_name)


def sliced_invariant_statistical_loss(
    fake: Real[ArrayLike, "N K *event"],
    real: Real[ArrayLike, "N *event"],
    *,
    key: PRNGKeyArray | None = None,
    num_directions: int = 100,
    directions: Real[ArrayLike, "directions ..."] | None = None,
    temperature: Real[ArrayLike, ""] | None = None,
    histogram: Histogram = "exact",
    divergence: DivergenceName | Divergence = "l2",
    dither_key: PRNGKeyArray | None = None,
    num_worst: int | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Float[Array, ""]:
    """The mean of `invariant_statistical_loss` over projections of the samples on directions.

    Args:
        fake: K generated samples for each real one.
        real: the data, with any event shape.
        key: draws `random_directions(key, num_directions, dim)`. Pass a new one at each step.
        num_directions: how many directions `key` draws.
        directions: your own in place of `key`, of shape `(directions, dim)` or
            `(directions, *event)`. They are used as given, so normalise them first.
        temperature: as in `rank_histogram`. `None` gives each direction its own.
        histogram: as in `rank_histogram`.
        divergence: as in `invariant_statistical_loss`.
        dither_key: as in `rank_histogram`.
        num_worst: average over only this many of the directions, those with the largest loss.
        axis_name: as in `rank_histogram`.
        implementation: as in `rank_histogram`.

    Examples:
        >>> import jax, gpulosses
        >>> fake_key, real_key, key = jax.random.split(jax.random.key(0), 3)
        >>> fake = jax.random.normal(fake_key, (500, 10, 4, 4))
        >>> real = jax.random.normal(real_key, (500, 4, 4))
        >>> near = gpulosses.sliced_invariant_statistical_loss(fake, real, key=key)
        >>> far = gpulosses.sliced_invariant_statistical_loss(fake + 1, real, key=key)
        >>> print(near < 0.003, far > 0.03)
        True True
    """
    fake, real = arguments.paired_samples(fake, real)
    directions = arguments.drawn_or_given(fake, real, key, num_directions, directions)
    histograms = _paired(temperature, dither_key, histogram, axis_name, implementation)
    return _loss(histograms, fake, real, directions, divergence, num_worst, axis_name)


def pooled_invariant_statistical_loss(
    fake: Real[ArrayLike, "M *event"],
    real: Real[ArrayLike, "N *event"],
    *,
    key: PRNGKeyArray | None = None,
    num_directions: int = 100,
    directions: Real[ArrayLike, "directions ..."] | None = None,
    num_fakes: int = 10,
    temperature: Real[ArrayLike, ""] | None = None,
    divergence: DivergenceName | Divergence = "l2",
    dither_key: PRNGKeyArray | None = None,
    num_worst: int | None = None,
    axis_name: AxisName = None,
) -> Float[Array, ""]:
    """Sliced ISL in which all real samples share M fakes, in O((N + M) log(N + M)) a direction.

    Along a direction, `u[n]` is the mean over the fakes of `F((real[n] - fake[m]) / τ)`, with F the
    Laplace CDF. Bin j of the histogram is the mean of `C(K, j) u^j (1 - u)^(K - j)`: the chance
    that j of K fakes drawn from the pool lie below a real sample.

    Args:
        fake: the pool of generated samples.
        real: the data, with the same event shape.
        key: as in `sliced_invariant_statistical_loss`. Scalar samples need no directions.
        num_directions: how many directions `key` draws.
        directions: as in `sliced_invariant_statistical_loss`.
        num_fakes: K. A larger one sees finer detail at no cost in generator calls, but raises the
            level at which the loss bottoms out.
        temperature: τ, a positive scalar in the units of the data. `None` takes a tenth of the
            geometric mean of each sample's distance from the median of the other kind, for each
            direction, with its gradient stopped.
        divergence: as in `invariant_statistical_loss`.
        dither_key: as in `rank_histogram`, with Laplace noise.
        num_worst: as in `sliced_invariant_statistical_loss`.
        axis_name: as in `rank_histogram`. Every device receives all the samples.

    Examples:
        >>> import jax, gpulosses
        >>> fake_key, real_key, key = jax.random.split(jax.random.key(0), 3)
        >>> fake = jax.random.normal(fake_key, (800, 4))
        >>> real = jax.random.normal(real_key, (500, 4))
        >>> near = gpulosses.pooled_invariant_statistical_loss(fake, real, key=key)
        >>> far = gpulosses.pooled_invariant_statistical_loss(fake + 1, real, key=key)
        >>> print(near < 0.003, far > 0.03)
        True True
    """
    fake, real = arguments.pooled_samples(fake, real)
    if key is not None or directions is not None or real.size > len(real):
        directions = arguments.drawn_or_given(fake, real, key, num_directions, directions)
    histograms = functools.partial(
        pooled_histograms,
        temperature=_temperature(temperature),
        dither_key=dither_key,
        num_fakes=as_count("num_fakes", num_fakes),
        axis_name=axis_name,
    )
    return _loss(histograms, fake, real, directions, divergence, num_worst, axis_name)


def _paired(
    temperature: ArrayLike | None,
    dither_key: PRNGKeyArray | None,
    histogram: Histogram,
    axis_name: AxisName,
    implementation: Implementation,
) -> Histograms:
    check_option("histogram", histogram, HISTOGRAMS)
    check_option("implementation", implementation, IMPLEMENTATIONS)
    return functools.partial(
        sliced_histograms,
        temperature=_temperature(temperature),
        dither_key=dither_key,
        histogram=histogram,
        axis_name=axis_name,
        implementation=implementation,
    )


def _temperature(temperature: ArrayLike | None) -> Array | None:
    return None if temperature is None else as_positive_scalar("temperature", temperature)


def _loss(
    histograms: Histograms,
    fake: Array,
    real: Array,
    directions: Array | None,
    divergence: DivergenceName | Divergence,
    num_worst: int | None,
    axis_name: AxisName,
) -> Float[Array, ""]:
    distances = distances_by(divergence)
    count = 1 if directions is None else len(directions)
    if num_worst is not None and as_count("num_worst", num_worst) > count:
        raise ValueError(
            f"`num_worst` is {num_worst}, but there are only {count} directions to choose from."
        )
    if num_worst is None or directions is None or num_worst == count:
        loss = jnp.mean(distances(histograms(fake, real, directions)))
    else:
        # The candidates are only ranked, so the backward pass visits none but the worst.
        candidates = lax.stop_gradient(distances(histograms(fake, real, directions)))
        worst = directions[lax.top_k(candidates, num_worst)[1]]
        loss = jnp.mean(distances(histograms(fake, real, worst)))
        loss = poison(loss, jnp.isnan(candidates).any())
    if axis_name is None or directions is None:
        return loss
    # A key for each device is a common habit, and would mix histograms of different directions.
    return poison(loss, differs_across(directions, axis_name))
