"""Warnings for shapes that broadcast, but are probably a mistake.

Shapes are checked while a loss is traced, which happens once. So `compiled` collects the messages
then, keeps them with the traced loss, and repeats them at each call.
"""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator

from gpulosses._core.callers import frames_to_user

_collected = contextvars.ContextVar[list[str] | None]("broadcast_warnings", default=None)

Shape = tuple[int, ...]


class BroadcastWarning(UserWarning):
    """Shapes broadcast in a way that is probably a mistake. The message gives the cure.

    The loss still returns the result of ordinary broadcasting. To make this an error, call
    `warnings.simplefilter("error", gpulosses.BroadcastWarning)`.
    """


def warn(message: str) -> None:
    if (messages := _collected.get()) is not None:
        messages.append(message)
        return
    warnings.warn(message, BroadcastWarning, stacklevel=frames_to_user() + 1)


@contextlib.contextmanager
def collected() -> Iterator[list[str]]:
    """Holds back the warnings of its body, and gives their messages."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)


@contextlib.contextmanager
def refused() -> Iterator[None]:
    """Raises in place of its body's warnings, for a function that never accepted such shapes."""
    with collected() as messages:
        yield
    if messages:
        raise ValueError(messages[0].replace(" It is applied to the last.", ""))


def fits(shape: Shape, full: Shape) -> bool:
    """Whether `shape` broadcasts to `full` without enlarging it."""
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(size in (1, whole) for size, whole in pairs)


def warn_if_ambiguous(name: str, shape: Shape, full: Shape, row: Shape = ()) -> None:
    """Broadcasting aligns the last axes. A shape that also fits the first may be meant for them.

    `row` is any further axes that both have, of classes or features.
    """
    ones = (1,) * (len(full) - len(shape))
    if shape + ones != ones + shape and fits(shape + ones, full):
        warn(
            f"`{name}` has shape {shape + row}, which fits both the first and the last axes of "
            f"{full + row}. It is applied to the last. Say which you mean, by reshaping it to "
            f"{shape + ones + row} or {ones + shape + row}."
        )
