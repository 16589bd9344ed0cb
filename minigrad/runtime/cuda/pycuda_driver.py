"""`driver.Driver` through PyCUDA, which has no graphs and cannot name another's stream."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

from minigrad.runtime.cuda.driver import Handle, KernelCall, gpu_count
from minigrad.runtime.cuda.versions import driver_version
from minigrad.runtime.errors import DeviceError, NoDeviceError


def _host(address: int, nbytes: int) -> Any:
    return (ctypes.c_char * nbytes).from_address(address)


class PyCUDADriver:
    has_graphs = False

    def __init__(self, ordinal: int) -> None:
        if ordinal >= (count := gpu_count()):
            raise NoDeviceError(f"CUDA:{ordinal} does not exist: the driver sees {count} GPU(s)")
        try:
            from pycuda import driver
        except ImportError as error:
            advice = 'run `pip install ".[pycuda]"` in minigrad\'s folder'
            raise DeviceError(f"CUDA_DRIVER=pycuda needs PyCUDA ({error}); {advice}") from None
        self.api = driver
        driver.init()
        self.release = driver_version(driver.get_driver_version())
        self._device = driver.Device(ordinal)
        self.context = self._device.retain_primary_context()
        self.stream = self._call(driver.Stream, 0)  # it takes turns with the default stream
        self._allocations: dict[int, Any] = {}  # PyCUDA frees memory along with these objects

    def _call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self.context.push()
        try:
            return function(*arguments, **options)
        except self.api.MemoryError:
            raise MemoryError from None
        except self.api.Error as error:
            raise DeviceError(str(error)) from None
        finally:
            self.context.pop()

    @contextlib.contextmanager
    def current(self) -> Iterator[int]:
        self.context.push()
        try:
            yield self.stream.handle
        finally:
            self.context.pop()

    def attribute(self, name: str) -> int:
        return self._device.get_attribute(getattr(self.api.device_attribute, name))

    def synchronize(self) -> None:
        self._call(self.stream.synchronize)

    def synchronize_context(self) -> None:
        self._call(self.api.Context.synchronize)

    def order(self, earlier: int, later: int) -> None:
        self.synchronize_context()

    def memory_info(self) -> tuple[int, int]:
        return self._call(self.api.mem_get_info)

    def allocate(self, nbytes: int) -> int:
        allocation = self._call(self.api.mem_alloc, nbytes)
        self._allocations[int(allocation)] = allocation
        return int(allocation)

    def free(self, address: int) -> None:
        self._call(self._allocations.pop(address).free)

    def allocate_pinned(self, nbytes: int) -> int:
        array = self._call(self.api.pagelocked_empty, nbytes, "uint8")
        self._allocations[array.ctypes.data] = array
        return array.ctypes.data

    def copy_in(self, address: int, host: int, nbytes: int) -> None:
        self._call(self.api.memcpy_htod_async, address, _host(host, nbytes), self.stream)

    def copy_out(self, host: int, address: int, nbytes: int) -> None:
        self._call(self.api.memcpy_dtoh_async, _host(host, nbytes), address, self.stream)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        self._call(self.api.memcpy_dtod_async, destination, source, nbytes, self.stream)

    def create_event(self, timed: bool) -> Handle:
        return self._call(self.api.Event, 0 if timed else self.api.event_flags.DISABLE_TIMING)

    def record(self, event: Handle) -> None:
        self._call(event.record, self.stream)

    def wait(self, event: Handle) -> None:
        self._call(event.synchronize)

    def seconds_between(self, start: Handle, end: Handle) -> float:
        return self._call(end.time_since, start) / 1000

    def destroy_event(self, event: Handle) -> None:
        """It goes with its last reference."""

    def load_function(self, cubin: bytes, name: str, shared_bytes: int) -> Handle:
        module = self._call(self.api.module_from_buffer, cubin)
        function = self._call(module.get_function, name)
        if shared_bytes:
            limit = self.api.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call(function.set_attribute, limit, shared_bytes)
        return function

    def launch(self, call: KernelCall) -> None:
        first = ctypes.c_uint64.from_address(call.parameters).value  # the others follow it
        packed = bytes(call.padding) + ctypes.string_at(first, 8 * call.parameter_count)
        shape = call.grid, (call.threads, 1, 1)
        # The one launch that keeps no state in the function, which threads share.
        self._call(call.function._launch_kernel, *shape, packed, call.shared_bytes, self.stream)
