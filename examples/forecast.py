"""Forecasts next month's sea temperature as a distribution, with ISL and an adaptive K.

The data is NOAA's monthly surface temperature in the Niño 1+2 region, 1950 to 2010, from
statsmodels. The model sees the last three months and the season. Coverage shows whether a forecast
is calibrated, and the CRPS whether it is also sharp.
"""

import argparse
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure
from statsmodels.datasets import elnino

import gpulosses

LAGS, MAX_FAKES, HELD_OUT_MONTHS, STEPS_PER_TEST = 3, 16, 180, 50
Features = Float[Array, "months features"]


class Forecaster(eqx.Module):
    """A linear forecast, plus noise that a network shapes to the situation."""

    centre: Float[Array, " features"]
    spread: eqx.nn.MLP

    def __call__(self, features: Features, count: int, key: PRNGKeyArray) -> Array:
        def draw(features: Array, noise: Array) -> Array:
            return self.spread(jnp.append(features, noise))

        noise = jax.random.normal(key, (len(features), count))
        errors = jax.vmap(jax.vmap(draw, (None, 0)))(features, noise)
        return (features @ jax.lax.stop_gradient(self.centre))[:, None] + errors


def load() -> tuple[np.ndarray, np.ndarray]:
    table: Any = elnino.load().data
    series = table.to_numpy(np.float32)[:, 1:].ravel()
    lags = np.lib.stride_tricks.sliding_window_view(series[:-1], LAGS)
    phases = np.outer(np.arange(LAGS, len(series)), [1, 2]) * np.pi / 6
    columns = [(lags - 23) / 2, np.sin(phases), np.cos(phases), np.ones((len(lags), 1))]
    return np.hstack(columns, dtype=np.float32), series[LAGS:]


def train(features: Any, targets: Any, steps: int) -> tuple[Forecaster, list[int]]:
    """Returns the model, and each K that it was trained with."""
    model_key, key = jax.random.split(jax.random.key(0))
    # Uniform ranks mean calibrated, not sharp: a forecast that ignores the past has them too.
    # So least squares places the centre, and ISL shapes the errors around it.
    centre = jnp.linalg.lstsq(features, targets)[0]
    model = Forecaster(centre, eqx.nn.MLP(len(centre) + 1, "scalar", 32, 1, key=model_key))
    optimiser = optax.adam(optax.cosine_decay_schedule(3e-3, steps))

    @eqx.filter_jit  # `num_fakes` is static, so this compiles once for each K.
    def step(model: Forecaster, state: Any, num_fakes: int, key: PRNGKeyArray) -> Any:
        def loss(model: Forecaster) -> Array:
            fake_key, dither_key = jax.random.split(key)
            fake = model(features, num_fakes, fake_key)
            return gpulosses.invariant_statistical_loss(fake, targets, dither_key=dither_key)

        updates, state = optimiser.update(eqx.filter_grad(loss)(model), state)
        return eqx.apply_updates(model, updates), state

    state, history = optimiser.init(eqx.filter(model, eqx.is_array)), [2]
    for index, step_key in enumerate(jax.random.split(key, steps)):
        if index % STEPS_PER_TEST == 0:
            fake = model(features, MAX_FAKES, step_key)
            history.append(int(gpulosses.adaptive_num_fakes(fake, targets, num_fakes=history[-1])))
        model, state = step(model, state, history[-1], step_key)
    return model, sorted(set(history))


def coverage(draws: np.ndarray, truth: np.ndarray, level: float) -> tuple[float, float]:
    """The share of months inside the central interval, and the interval's mean width."""
    low, high = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=1)
    return float(np.mean((low <= truth) & (truth <= high))), float(np.mean(high - low))


def plot(forecasts: dict[str, np.ndarray], truth: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="year", ylabel="°C")
    years = 2011 + np.arange(-len(truth), 0) / 12
    for name, colour in {"Climatology": "0.85", "ISL": "C0"}.items():
        low, high = np.quantile(forecasts[name], [0.05, 0.95], axis=1)
        label = f"{name}: 90% interval, CRPS {gpulosses.crps(forecasts[name], truth).mean():.2f} °C"
        axes.fill_between(years, low, high, color=colour, alpha=0.6, linewidth=0, label=label)
    axes.plot(years, truth, "k.", markersize=3, label="measured")
    figure.legend(loc="outside upper center", ncols=3, fontsize="small", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.forecast", description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="(default: 1000)")
    parser.add_argument("--output", type=Path, default=Path("outputs/forecast.png"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    path = args.output
    path.parent.mkdir(parents=True, exist_ok=True)
    (past, recent), (targets, truth) = (np.split(x, [-HELD_OUT_MONTHS]) for x in load())
    model, history = train(past, targets, args.steps)
    draws = np.asarray(model(jnp.asarray(recent), 1000, jax.random.key(1)))

    centre, rng = np.asarray(model.centre), np.random.default_rng(0)
    noise = np.std(targets - past @ centre) * rng.normal(size=draws.shape)
    forecasts = {
        "ISL": draws,
        "Gaussian": (recent @ centre)[:, None] + noise,
        "Climatology": rng.choice(targets, draws.shape),  # Any earlier month, at random.
    }
    print(f"K: {', '.join(map(str, history))}")
    for name, forecast in forecasts.items():
        print(f"{name}, CRPS: {gpulosses.crps(forecast, truth).mean():.3f} °C")
        for level in (0.5, 0.8, 0.9):
            share, width = coverage(forecast, truth, level)
            print(f"{name}, {level:.0%} interval: covers {share:.0%}, {width:.2f} °C wide")
    plot(forecasts, truth, path)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
