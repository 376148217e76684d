"""Keeping the host ahead of the device: copies that do not block, and prefetching."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


def copy_to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would synchronize the stream, so `values` go through pinned memory."""
    tensor = torch.as_tensor(values)
    if device.type in ("cuda", "xpu") and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def start_copy_to_host(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Return a function that waits for the copy. The host can launch more kernels before it calls that function."""
    if not tensor.is_cuda:
        return tensor.cpu().numpy
    copy, event = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream(tensor.device).record_event()

    def wait_for_copy() -> np.ndarray:
        event.synchronize()
        return copy.numpy()

    return wait_for_copy


def map_ahead[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Like `map`, but a thread computes the next result while the caller uses the current one."""
    result = function(items[0])
    with ThreadPoolExecutor(1) as executor:
        for item in items[1:]:
            future = executor.submit(function, item)
            yield result
            result = future.result()
    yield result


class TensorContainer:
    """Base class of dataclasses whose tensor fields move to a device together."""

    def to(self, device: torch.device) -> Self:
        values: dict[str, Any] = vars(self)
        moved = {name: copy_to_device(value, device) for name, value in values.items() if isinstance(value, Tensor)}
        nested = {name: value.to(device) for name, value in values.items() if isinstance(value, TensorContainer)}
        return type(self)(**values | moved | nested)
