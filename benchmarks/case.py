"""What a family of losses provides to be benchmarked."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from benchmarks.floor import Work

OURS = "gpulosses"
MakeInputs = Callable[[], tuple[np.ndarray, ...]]


@dataclasses.dataclass(frozen=True)
class Contender:
    """A scalar loss of the case's inputs. Its value and gradient are timed.

    Attributes:
        framework: whose arrays `loss` takes. It is compiled by `jax.jit` or `torch.compile`.
            A torch loss gets the `torch` module first, so that no other process imports it.
        is_peer: whether speed-ups count against it. Our own variants are not peers.
        differentiate: false for a yardstick, which is a JAX function that is only evaluated.
        is_rough: true if it need not agree with ours, as it is known to be less accurate.
        num_gradients: how many of the first inputs to differentiate in.
        library: what provides a torch loss's own kernels, in which case it is not compiled.
        xla_flags: what it needs in order to compile.
        start: for a whole training step in JAX, makes the first state: the model and all else that
            a step updates. `loss` is then the step, from the state and the inputs to a loss and the
            next state. The first step's loss and Adam's first moments, which are then a multiple
            of the gradient, are compared with the other contenders'.
        compared_at: a matmul precision at which to take that first step again, for the comparison.
    """

    name: str
    framework: Literal["jax", "torch"]
    loss: Callable[..., Any]
    is_peer: bool = True
    differentiate: bool = True
    is_rough: bool = False
    num_gradients: int = 1
    library: str | None = None
    xla_flags: str = ""
    start: Callable[[], Any] | None = None
    compared_at: str | None = None


class Point(NamedTuple):
    """Where a case goes in a chart of time against size."""

    series: str
    quantity: str
    size: int


@dataclasses.dataclass(frozen=True)
class Case:
    """One problem. Its functions are sent to other processes, so they must be picklable.

    Attributes:
        contenders: the first is ours or a yardstick, and the others must agree with it.
        work: what sets the floor, if the case has one.
        tolerance: the relative error, in value and in gradient norm, that counts as agreement.
        truth: gives the value in float64, if each contender's error is to be shown.
        is_huge: whether its contenders fill so much of the card that no other huge case fits.
    """

    name: str
    make_inputs: MakeInputs
    contenders: tuple[Contender, ...]
    work: Work | None
    tolerance: float
    truth: Callable[[], float] | None = None
    point: Point | None = None
    is_huge: bool = False


Entry = tuple[Case, Contender]
# A contender's figures or its error, and its outputs if it ran.
Outcome = tuple[dict[str, Any], Any]
