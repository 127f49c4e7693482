"""Records what PyTorch and Keras give for the rows of docs/migrating.md, so the tests need neither.

After changing a cell of theirs, run this with torch and keras installed. It fails if either has a
loss with no row.

    python tests/interop/record_peers.py

Run it by path, since importing `tests` imports jax.
"""

import inspect
import json
import os
import re
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
RECORD = ROOT / "tests/data/migrating.json"

# The inputs to differentiate. PyTorch has no derivative in a loss's weights.
VARIABLES = {"x", "y", "z", "p", "q", "h", "W", "b", "u", "t", "X", "A", "E", "P"}

# Three frames cannot spell the second sequence, which needs a blank between its equal labels.
TOO_FEW_FRAMES = {"m": [6, 3, 4]}


def rows(library):
    """The page's pairs of that library's expression and ours."""
    page = (ROOT / "docs/migrating.md").read_text("utf-8")
    tables = re.findall(rf"^\| {library} \| gpulosses \|\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    lines = "".join(tables).splitlines()
    return [tuple(cell.strip(" `") for cell in line.split("|")[1:-1]) for line in lines]


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def make_inputs():
    """The page's variables. Each has axes of unequal lengths, so a wrong axis cannot pass."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(size=shape).round(2)

    shape, label_map = (2, 4, 3), rng.integers(3, size=(2, 4, 5))
    inputs = {
        "x": 2 * normal(*shape),
        "y": normal(*shape),
        "z": normal(*shape),
        "p": rng.uniform(0.01, 0.99, shape).round(2),
        "q": softmax(normal(*shape), 1),
        "w": rng.uniform(0.1, 5, shape).round(2),
        "k": [[0, -100, 3], [2, 1, 3]],
        "c": [1.0, 2.0, 10.0, 0.5],
        "h": normal(2, 3, 5),
        "W": normal(4, 5),
        "b": normal(4),
        "u": np.log(softmax(normal(3, 6, 5), -1)),
        "t": softmax(normal(3, 6, 5), -1),
        "s": [[1, 4, 2, 3], [2, 2, 1, 0], [0, 0, 0, 0]],
        "m": [6, 5, 4],
        "n": [4, 3, 0],
        "X": normal(2, 3, 4, 5),
        "K": label_map,
        "Y": np.moveaxis(np.eye(3)[label_map], -1, 1),
    }
    labels = np.array([0, 2, 3, 0, 3, 2])
    lists = np.array([[0, 2, -1, -1], [3, -1, -1, -1], [1, 3, 0, -1]] * 2)
    inputs |= {
        "r": rng.choice([-1.0, 1.0], shape),
        "A": normal(6, 4),
        "E": normal(6, 4),
        "P": softmax(normal(6, 4), 1),
        "g": [1.0, -1.0, -1.0, 1.0, -1.0, -1.0],
        "o": rng.uniform(0.1, 5, 6).round(2),
        "j": labels,
        "J": np.eye(4)[labels],
        "L": lists,
        "M": (lists[..., None] == np.arange(4)).any(1).astype(float),
    }
    return {name: np.asarray(value).tolist() for name, value in inputs.items()}


def pytorch_losses(functional):
    """The names of each loss, of which the page must call one."""

    def is_loss(name, function):
        if not inspect.isfunction(function):
            return name.endswith("_loss")
        return name.endswith("_loss") or "reduction" in inspect.signature(function).parameters

    return [{name} for name, x in public(functional).items() if is_loss(name, x)]


def keras_losses(losses):
    """As `pytorch_losses`. A class stands for the function that it wraps too."""
    tools = "Loss", "deserialize", "get", "serialize"
    named = {name: x for name, x in public(losses).items() if name not in tools}
    wrapped = {name: getattr(x(), "fn", None) for name, x in named.items() if inspect.isclass(x)}
    return [{name, *(k for k, fn in wrapped.items() if fn is x)} for name, x in named.items()]


def public(module):
    return {name: x for name, x in vars(module).items() if callable(x) and name[0] != "_"}


def check_complete(library, losses):
    called = {re.split(r"\W", theirs)[0] for theirs, _ in rows(library)}
    if missing := sorted({min(names) for names in losses if not names & called}):
        raise SystemExit(f"docs/migrating.md has no row for {library}'s {', '.join(missing)}.")


def record(torch, expression, names, inputs):
    changed = TOO_FEW_FRAMES if "zero_infinity" in expression else {}
    tensors = {name: torch.tensor(np.array(value)) for name, value in (inputs | changed).items()}
    variables = {name: tensors[name].requires_grad_() for name in sorted(VARIABLES)}
    value = eval(expression, names | tensors)
    value.backward()
    gradients = {name: x.grad.tolist() for name, x in variables.items() if x.grad is not None}
    return {"changed_inputs": changed, "value": value.item(), "gradients": gradients}


def one_a_line(items):
    lines = (f"{json.dumps(key)}: {json.dumps(x, allow_nan=False)}" for key, x in items.items())
    return "{\n  " + ",\n  ".join(lines) + "\n}"


def main():
    # On this back end, torch differentiates both libraries.
    os.environ["KERAS_BACKEND"] = "torch"
    # Imported here, so that the tests can load this file without them.
    import keras  # pyright: ignore[reportMissingImports]
    import torch  # pyright: ignore[reportMissingImports]

    keras.config.set_floatx("float64")
    check_complete("PyTorch", pytorch_losses(torch.nn.functional))
    check_complete("Keras", keras_losses(keras.losses))
    names = {"PyTorch": vars(torch.nn.functional), "Keras": vars(keras.losses) | {"ops": keras.ops}}
    inputs = make_inputs()
    results = {
        theirs: record(torch, theirs, names[library], inputs)
        for library in names
        for theirs, _ in rows(library)
    }
    RECORD.write_text(
        f'{{"torch": "{torch.__version__}", "keras": "{keras.__version__}",\n'
        f'"inputs": {one_a_line(inputs)},\n"results": {one_a_line(results)}}}\n',
        "utf-8",
    )


if __name__ == "__main__":
    main()
