"""The recipes in docs/fine_tuning.md, against formulas that hold all the logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.project.test_manual import run_snippet

pytestmark = pytest.mark.usefixtures("usual_promotion")

rng = np.random.default_rng(0)
HEAD = np.float32(rng.normal(size=(6, 5, 4))), np.float32(rng.normal(size=(11, 4)))
LABELS = rng.integers(11, size=(6, 5))
# A prompt of one token, then completions of different lengths. Two are empty.
MASK = (np.arange(5) > 0) & (np.arange(5) <= np.array([[4], [3], [0], [0], [1], [2]]))
PADDED_LABELS = np.where(MASK, LABELS, -100)


@pytest.fixture(scope="module")
def recipes():
    return run_snippet("docs/fine_tuning.md")


def log_prob_and_entropy(head):
    features, embedding = head
    log_p = jax.nn.log_softmax(features @ embedding.T)
    return (log_p * np.eye(11, dtype="f")[LABELS]).sum(-1), -(jnp.exp(log_p) * log_p).sum(-1)


def another_policy(*shifts):
    """Log-probabilities that differ from the head's by one amount at each position."""
    return np.where(MASK, jax.jit(log_prob_and_entropy)(HEAD)[0] + np.float32(shifts), 0)


def assert_matches(value_and_grad, formula):
    results = jax.jit(value_and_grad)(HEAD), jax.jit(jax.value_and_grad(formula))(HEAD)
    for ours, expected in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-6, equal_nan=False)


def test_dpo(recipes):
    reference = another_policy(0, 1, -3, 0.5, -2)

    def formula(head):
        rewards = 0.1 * (MASK * (log_prob_and_entropy(head)[0] - reference)).sum(-1)
        return -jax.nn.log_softmax(jnp.stack([rewards[:3], rewards[3:]]), axis=0)[0].mean()

    def recipe(head):
        return recipes["dpo_loss"](*head, PADDED_LABELS, MASK, reference)

    assert_matches(jax.value_and_grad(recipe), formula)


@pytest.mark.parametrize("rewards", [[[3, 0, 1], [2, 7, -1]], [[1004, 1000, 1002], [1, 1, 1]]])
def test_grpo(recipes, rewards):
    # The ratio is clipped from below, from above and not at all, under either sign of advantage.
    old, reference = another_policy(0, 0.5, -0.5, 0.1, -0.1), another_policy(0, 1, -3, 0.5, -2)
    centred = rewards - np.mean(rewards, 1, keepdims=True)
    advantage = np.float32(centred / (np.std(rewards, 1, keepdims=True) + 1e-4)).reshape(6, 1)

    def formula(head):
        log_prob, entropy = log_prob_and_entropy(head)
        ratio, odds = jnp.exp(log_prob - old), jnp.exp(reference - log_prob)
        clipped = jnp.where(advantage > 0, jnp.minimum(ratio, 1.2), jnp.maximum(ratio, 0.8))
        objective = advantage * clipped + 0.01 * entropy - 0.04 * (odds - jnp.log(odds) - 1)
        return -objective[MASK].mean()

    def recipe(head):
        return recipes["grpo_loss"](*head, PADDED_LABELS, MASK, np.float32(rewards), old, reference)

    assert_matches(jax.value_and_grad(recipe), formula)


def test_accumulation_with_unequal_and_empty_micro_batches(recipes):
    batch = np.arange(6).reshape(3, 2), PADDED_LABELS.reshape(3, 2, 5), MASK.reshape(3, 2, 5)

    def model(head, rows):
        return head[0][rows], head[1]

    assert_matches(
        lambda head: recipes["accumulated_value_and_grad"](model, head, *batch),
        lambda head: -log_prob_and_entropy(head)[0][MASK].mean(),
    )
