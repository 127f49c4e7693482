"""Compiles and measures one contender, in JAX or in PyTorch."""

import collections
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from benchmarks.case import Contender

Copies = list[tuple[Any, ...]]

# Calls rotate among copies of the inputs, so that any above 7 MB come from beyond the L2 cache.
_ROTATED_BYTES, _MAX_COPIES = 128 * 2**20, 8
_COMPARED_ENTRIES = 2**23
_REPEATS, _SECONDS_PER_REPEAT, _MAX_CALLS = 7, 0.05, 100


class _Jax:
    def __init__(self, contender: Contender, inputs: Copies) -> None:
        self.inputs = jax.block_until_ready([jax.device_put(arrays) for arrays in inputs])
        self.device = jax.devices()[0].device_kind
        loss, positions = contender.loss, range(contender.num_gradients)
        self._function = jax.value_and_grad(loss, positions) if contender.differentiate else loss

    def compile(self) -> None:
        self._compiled: Any = jax.jit(self._function).lower(*self.inputs[0]).compile()

    def call(self, *inputs: Any) -> Any:
        return self._compiled(*inputs)

    def wait(self, result: Any) -> None:
        jax.block_until_ready(result)

    def to_compare(self, result: Any) -> list[Any]:
        return jax.tree.leaves(result)

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.asarray(array, np.float32)

    def memory(self) -> dict[str, int | None]:
        return {"scratch_bytes": self._compiled.memory_analysis().temp_size_in_bytes}

    def kernel_events(self, run: Callable[[], Any]) -> list[tuple[str, float]]:
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                run()
            [path] = Path(folder).rglob("*.xplane.pb")
            profile = jax.profiler.ProfileData.from_file(str(path))
        planes = (plane for plane in profile.planes if plane.name.startswith("/device:GPU"))
        streams = (line for plane in planes for line in plane.lines if "Stream" in line.name)
        return [(event.name, event.duration_ns / 1e3) for line in streams for event in line.events]


class _JaxStep(_Jax):
    """Each call goes on from the state of the last, and reuses its buffers as training does."""

    def __init__(self, contender: Contender, inputs: Copies) -> None:
        super().__init__(contender, inputs)
        self._start: Any = contender.start
        self._compared_at = contender.compared_at
        self._state, static = eqx.partition(self._start(), eqx.is_array)

        def step(arrays: Any, *inputs: Any) -> Any:
            value, state = contender.loss(eqx.combine(arrays, static), *inputs)
            return value, eqx.filter(state, eqx.is_array)

        self._step = jax.jit(step, donate_argnums=0)

    def compile(self) -> None:
        self._compiled = self._step.lower(self._state, *self.inputs[0]).compile()

    def call(self, *inputs: Any) -> Any:
        value, self._state = self._compiled(self._state, *inputs)
        return value

    def to_compare(self, result: Any) -> list[Any]:
        state = self._state
        if self._compared_at:
            with jax.default_matmul_precision(self._compared_at):
                result, state = self._step(eqx.filter(self._start(), eqx.is_array), *self.inputs[0])
        moments = optax.tree_utils.tree_get_all_with_path(state, "mu")
        return [result, *(ravel_pytree(moment)[0] for _, moment in moments)]

    def memory(self) -> dict[str, int | None]:
        plan = self._compiled.memory_analysis()
        results = plan.output_size_in_bytes - plan.alias_size_in_bytes
        peak = plan.argument_size_in_bytes + plan.temp_size_in_bytes + results
        return super().memory() | {"peak_bytes": peak}


class _Torch:
    def __init__(self, contender: Contender, inputs: Copies) -> None:
        import torch  # pyright: ignore[reportMissingImports]

        torch.set_float32_matmul_precision("high")  # tf32, which is JAX's default.
        self._torch, self._num_gradients = torch, contender.num_gradients
        loss = functools.partial(contender.loss, torch)
        self._loss = loss if contender.library else torch.compile(loss, dynamic=False)
        self._on_gpu = torch.cuda.is_available()
        self.device = torch.cuda.get_device_name() if self._on_gpu else "cpu"
        target = "cuda" if self._on_gpu else "cpu"

        def convert(x: np.ndarray) -> Any:  # By its bytes, as torch cannot read NumPy's bfloat16.
            return torch.tensor(x.view(np.uint8), device=target).view(getattr(torch, x.dtype.name))

        self.inputs = [list(map(convert, arrays)) for arrays in inputs]

    def compile(self) -> None:
        """It happens in the first call."""

    def call(self, *inputs: Any) -> tuple[Any, Any]:
        leaves = [x.requires_grad_() for x in inputs[: self._num_gradients]]
        value = self._loss(*inputs)
        return value, self._torch.autograd.grad(value, leaves)

    def wait(self, result: Any) -> None:
        if self._on_gpu:
            self._torch.cuda.synchronize()

    def to_compare(self, result: Any) -> list[Any]:
        return jax.tree.leaves(result)

    def to_numpy(self, array: Any) -> np.ndarray:
        return array.detach().float().cpu().numpy()

    def memory(self) -> dict[str, int | None]:
        if not self._on_gpu:
            return {"scratch_bytes": None}
        cuda = self._torch.cuda
        cuda.reset_peak_memory_stats()
        before = cuda.memory_allocated()
        _, gradients = self.call(*self.inputs[0])
        scratch = cuda.max_memory_allocated() - before - sum(x.nbytes for x in gradients)
        return {"scratch_bytes": max(0, scratch)}

    def kernel_events(self, run: Callable[[], Any]) -> list[tuple[str, float]]:
        profiler = self._torch.profiler
        with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
            run()
        on_gpu = self._torch.autograd.DeviceType.CUDA
        events = profile.events() or []
        return [(event.name, event.device_time) for event in events if event.device_type == on_gpu]


def copies_of(inputs: tuple[np.ndarray, ...]) -> Copies:
    return [inputs] * min(_MAX_COPIES, -(-_ROTATED_BYTES // sum(x.nbytes for x in inputs)))


class Runner:
    """Compiles a contender when made. `measure` then needs the device to itself."""

    def __init__(self, inputs: Copies, contender: Contender) -> None:
        frameworks = {"jax": _JaxStep if contender.start else _Jax, "torch": _Torch}
        self._framework = frameworks[contender.framework](contender, inputs)
        start = time.perf_counter()
        self._framework.compile()
        result = self._run(1)
        self._compile_seconds = time.perf_counter() - start
        # From the first call, as Liger overwrites its input.
        arrays = self._framework.to_compare(result)
        self.outputs = [self._framework.to_numpy(x.reshape(-1)[:_COMPARED_ENTRIES]) for x in arrays]

    def measure(self, seconds_per_repeat: float = _SECONDS_PER_REPEAT) -> dict[str, Any]:
        calls = max(1, min(_MAX_CALLS, round(seconds_per_repeat / self._seconds_per_call(2))))
        wall = [1e6 * self._seconds_per_call(calls) for _ in range(_REPEATS)]
        kernels = collections.Counter()
        if self._framework.device != "cpu":
            for name, microseconds in self._framework.kernel_events(lambda: self._run(calls)):
                kernels[name] += microseconds / calls
        return {
            "device": self._framework.device,
            "device_us": kernels.total() or None,
            "wall_us": statistics.median(wall),
            "wall_us_range": [min(wall), max(wall)],
            **self._framework.memory(),
            "compile_s": self._compile_seconds,
            "slowest_kernels_us": {name[:60]: round(us, 1) for name, us in kernels.most_common(6)},
        }

    def _run(self, calls: int) -> Any:
        result = None
        for inputs in itertools.islice(itertools.cycle(self._framework.inputs), calls):
            result = self._framework.call(*inputs)
        self._framework.wait(result)
        return result

    def _seconds_per_call(self, calls: int) -> float:
        start = time.perf_counter()
        self._run(calls)
        return (time.perf_counter() - start) / calls
