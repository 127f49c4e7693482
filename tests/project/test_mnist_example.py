import gzip
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib import image

from examples import mnist
from examples.mnist_data import load_digits
from examples.mnist_judge import frechet_distance

LABELS = np.arange(205, dtype=np.uint8) % 10
IMAGES = np.broadcast_to(20 * LABELS[:, None, None], (205, 28, 28))


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.mark.slow
def test_training_brings_samples_closer(tmp_path, optimised):
    options = "--steps 300 --samples 64 --directions 32 --channels 4".split()  # noqa: SIM905
    command = [sys.executable, "-m", "examples.mnist", *options, "--output", tmp_path]
    printed = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    before, after = map(float, re.findall(r"training: ([\d.]+)", printed))
    assert after < before / 2
    assert image.imread(tmp_path / "samples.png").shape[:2] == (8 * 56, 10 * 56)
    assert image.imread(tmp_path / "loss.png").std() > 0


@pytest.mark.parametrize(("groups", "name"), [(10, "paired"), (1, "wasserstein")])
def test_the_other_losses_and_labels_reach_the_generator(groups, name):
    settings = mnist.Settings(1, 20, 3, 4, 1, 0.1, name)
    data, key = np.float32(IMAGES[:200] / 255).reshape(groups, -1, 784), jax.random.key(0)
    gradient = jax.jit(jax.grad(mnist.loss), static_argnums=3)(
        mnist.Generator(1, key), data, np.eye(784, dtype=np.float32), settings, key
    )
    on_labels = np.abs(gradient.dense[0].weight[:, mnist.NOISE_SIZE :]).sum(0)
    assert np.sum(on_labels > 0) == groups


def test_frechet_distance_of_a_stretched_and_shifted_sample():
    x = np.random.default_rng(0).normal(size=(99, 3)) @ np.tri(3)
    x -= x.mean(0)
    assert frechet_distance(x, 3 * x + 2) == pytest.approx(12 + 4 * np.trace(np.cov(x.T)))


def test_upsampling_is_a_transposed_convolution():
    layer, x = (
        mnist.ConvTranspose(3, 2, jax.random.key(0)),
        jax.random.normal(jax.random.key(1), (5, 5, 3)),
    )
    kernel = layer.patches.weight.reshape(2, 2, 2, 2, 2, 3).swapaxes(1, 2).reshape(4, 4, 2, 3)
    expected = jax.lax.conv_transpose(x[None] / 4, kernel, (2, 2), "SAME", transpose_kernel=True)
    np.testing.assert_allclose(layer(x), expected[0], atol=1e-6)


@pytest.mark.parametrize("form", ["npz", "idx", "gzip"])
def test_own_copy(form, tmp_path):
    path = tmp_path / "mnist.npz" if form == "npz" else tmp_path
    if form == "npz":
        np.savez(path, x_train=IMAGES, y_train=LABELS)
    for name, array in [("train-images-idx3-ubyte", IMAGES), ("train-labels-idx1-ubyte", LABELS)]:
        if form == "idx":
            (tmp_path / name).write_bytes(idx(array))
        elif form == "gzip":
            (tmp_path / f"{name}.gz").write_bytes(gzip.compress(idx(array)))
    training, held_out = load_digits(path)
    assert (training.shape, held_out.shape) == ((10, 18, 28, 28), (10, 2, 28, 28))
    np.testing.assert_allclose(training.mean((1, 2, 3)), np.arange(10) * 20 / 255, atol=1e-5)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES}, "not x_train and y_train"),
        ({"x_train": IMAGES[:, :8], "y_train": LABELS}, "28 x 28"),
        ({"x_train": IMAGES / 255, "y_train": LABELS}, "from 0 to 255"),
        ({"x_train": IMAGES, "y_train": LABELS + 1}, "each label"),
    ],
)
def test_wrong_contents(arrays, message, tmp_path):
    np.savez(tmp_path / "mnist.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        load_digits(tmp_path / "mnist.npz")


def test_truncated_file(tmp_path):
    (tmp_path / "train-images-idx3-ubyte").write_bytes(idx(IMAGES)[:-5])
    with pytest.raises(ValueError, match="its header says"):
        load_digits(tmp_path)
