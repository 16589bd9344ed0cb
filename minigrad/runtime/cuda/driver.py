"""The CUDA driver, through cuda-bindings. Callers see opaque handles and integer addresses."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from minigrad.runtime.cuda.versions import INSTALL_ADVICE, driver_version
from minigrad.runtime.errors import DeviceError, NoDeviceError

Handle = Any


class KernelCall(NamedTuple):
    function: Handle
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    parameters: int  # the address of an array of pointers to the arguments
    parameter_count: int  # in words of 64 bits
    padding: int  # bytes before the first, if they are given as one block


class _OutOfMemory(DeviceError):
    pass


def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NoDeviceError(
            "CUDA: no NVIDIA driver was found (libcuda.so.1); install one from "
            "https://www.nvidia.com/drivers, or use DEV=CPU"
        ) from None


def gpu_count() -> int:
    """Opens no context, which would take memory on the first GPU."""
    count = ctypes.c_int(0)
    with contextlib.suppress(NoDeviceError):
        if not library().cuInit(0):
            library().cuDeviceGetCount(ctypes.byref(count))
    return count.value


def ordinal_of(address: int) -> int:
    """The GPU that holds memory which another library allocated."""
    ordinal, attribute = ctypes.c_int(0), 9  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    if library().cuPointerGetAttribute(ctypes.byref(ordinal), attribute, ctypes.c_uint64(address)):
        raise ValueError(f"{address:#x} is not an address in a GPU's memory")
    return ordinal.value


class Driver:
    """One GPU's primary context and one stream in it, through cuda-bindings.

    The context is current only during a call. So any thread may call, and PyTorch or another GPU
    in the same process finds its own context as it left it.
    """

    has_graphs = True

    def __init__(self, ordinal: int) -> None:
        try:
            from cuda.bindings import __version__, driver
        except ImportError as error:
            raise DeviceError(f"CUDA needs cuda-bindings ({error}); {INSTALL_ADVICE}") from None
        self.api = api = driver
        (status,) = api.cuInit(0)
        if status in (api.CUresult.CUDA_ERROR_NO_DEVICE, api.CUresult.CUDA_ERROR_STUB_LIBRARY):
            raise NoDeviceError("CUDA: the NVIDIA driver sees no GPU")
        if int(status):
            raise self._error(api.cuInit, status)
        self.release = driver_version(self._query(api.cuDriverGetVersion))
        if self.release[0] < int(__version__.split(".")[0]):
            raise DeviceError(
                f"the NVIDIA driver supports CUDA {self.release[0]}, but cuda-bindings is "
                f"{__version__}; update the driver, or {INSTALL_ADVICE}"
            )
        if ordinal >= (count := self._query(api.cuDeviceGetCount)):
            raise NoDeviceError(f"CUDA:{ordinal} does not exist: the driver sees {count} GPU(s)")
        self._device = self._query(api.cuDeviceGet, ordinal)
        self.context = self._query(api.cuDevicePrimaryCtxRetain, self._device)
        # A blocking stream takes turns with the default one, where other libraries work on memory
        # that we share. Their copies from the host may return before the bytes have arrived.
        self._stream, self._diverted = self._call(api.cuStreamCreate, 0), threading.local()

    @property
    def stream(self) -> Handle:
        """Where this thread's work goes: elsewhere while it records a call for a graph."""
        return vars(self._diverted).get("stream", self._stream)

    @contextlib.contextmanager
    def current(self) -> Iterator[int]:
        """Makes the context current for another library, and gives it the stream."""
        self._query(self.api.cuCtxPushCurrent, self.context)
        try:
            yield int(self.stream)
        finally:
            self.api.cuCtxPopCurrent()

    def _error(self, function: Callable[..., Any], status: Any) -> DeviceError:
        meaning = (self.api.cuGetErrorString(status)[1] or b"unknown").decode()
        full = status == self.api.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        kind = _OutOfMemory if full else DeviceError
        return kind(f"{function.__name__}: {meaning} ({status.name}, {int(status)})")

    def _query(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For a function that needs no context."""
        result = function(*arguments)
        if int(result[0]):
            raise self._error(function, result[0])
        return result[-1]

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """It calls no other method: a replay comes here several times while the GPU waits."""
        api = self.api
        if int(status := api.cuCtxPushCurrent(self.context)[0]):
            raise self._error(api.cuCtxPushCurrent, status)
        try:
            result = function(*arguments)
        finally:
            api.cuCtxPopCurrent()
        if int(result[0]):
            raise self._error(function, result[0])
        return result[-1] if len(result) <= 2 else result[1:]

    def attribute(self, name: str) -> int:
        key = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return self._query(self.api.cuDeviceGetAttribute, key, self._device)

    def synchronize(self) -> None:
        self._call(self.api.cuStreamSynchronize, self._stream)

    def synchronize_context(self) -> None:
        """Waits for other libraries' streams too."""
        self._call(self.api.cuCtxSynchronize)

    def order(self, earlier: int, later: int) -> None:
        """Makes what the stream `later` is given next wait for what `earlier` has now."""
        event = self.create_event(timed=False)
        try:
            self._call(self.api.cuEventRecord, event, earlier)
            self._call(self.api.cuStreamWaitEvent, later, event, 0)
        finally:
            self.destroy_event(event)

    # Memory

    def memory_info(self) -> tuple[int, int]:
        return self._call(self.api.cuMemGetInfo)

    def allocate(self, nbytes: int) -> int:
        try:
            return int(self._call(self.api.cuMemAlloc, nbytes))
        except _OutOfMemory:
            raise MemoryError from None

    def free(self, address: int) -> None:
        self._call(self.api.cuMemFree, address)

    def allocate_pinned(self, nbytes: int) -> int:
        return int(self._call(self.api.cuMemHostAlloc, nbytes, 0))

    def copy_in(self, address: int, host: int, nbytes: int) -> None:
        self._call(self.api.cuMemcpyHtoDAsync, address, host, nbytes, self.stream)

    def copy_out(self, host: int, address: int, nbytes: int) -> None:
        self._call(self.api.cuMemcpyDtoHAsync, host, address, nbytes, self.stream)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        self._call(self.api.cuMemcpyDtoDAsync, destination, source, nbytes, self.stream)

    # Events

    def create_event(self, timed: bool) -> Handle:
        flags = 0 if timed else self.api.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        return self._call(self.api.cuEventCreate, flags)

    def record(self, event: Handle) -> None:
        self._call(self.api.cuEventRecord, event, self.stream)

    def wait(self, event: Handle) -> None:
        self._call(self.api.cuEventSynchronize, event)

    def seconds_between(self, start: Handle, end: Handle) -> float:
        return self._call(self.api.cuEventElapsedTime, start, end) / 1000

    def destroy_event(self, event: Handle) -> None:
        self._call(self.api.cuEventDestroy, event)

    # Kernels

    def load_function(self, cubin: bytes, name: str, shared_bytes: int) -> Handle:
        module = self._call(self.api.cuModuleLoadData, cubin)
        function = self._call(self.api.cuModuleGetFunction, module, name.encode())
        if shared_bytes:
            limit = self.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call(self.api.cuFuncSetAttribute, function, limit, shared_bytes)
        return function

    def launch(self, call: KernelCall) -> None:
        shape = *call.grid, call.threads, 1, 1, call.shared_bytes
        self._call(self.api.cuLaunchKernel, call.function, *shape, self.stream, call.parameters, 0)

    # Graphs

    def _node_parameters(self, call: KernelCall) -> Handle:
        node = self.api.CUDA_KERNEL_NODE_PARAMS()
        node.func = call.function
        node.gridDimX, node.gridDimY, node.gridDimZ = call.grid
        node.blockDimX, node.blockDimY, node.blockDimZ = call.threads, 1, 1
        node.sharedMemBytes = call.shared_bytes
        node.kernelParams = call.parameters
        return node

    def create_graph(self) -> Handle:
        return self._call(self.api.cuGraphCreate, 0)

    def add_node(self, graph: Handle, call: KernelCall, after: Sequence[Handle]) -> Handle:
        parameters = self._node_parameters(call)
        return self._call(self.api.cuGraphAddKernelNode, graph, after, len(after), parameters)

    @functools.cached_property
    def _capture_stream(self) -> Handle:
        # If this one blocked, using the default stream during a capture would be an error.
        flags = self.api.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        return self._call(self.api.cuStreamCreate, flags)

    def add_call(self, graph: Handle, queue: Callable[[], None], after: Sequence[Handle]) -> Handle:
        """A node that does what `queue` puts on the stream. None of that runs now."""
        api, stream = self.api, self._capture_stream
        relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._call(api.cuStreamBeginCapture, stream, relaxed)
        self._diverted.stream = stream
        try:
            queue()
        finally:
            del self._diverted.stream
            child = self._call(api.cuStreamEndCapture, stream)
        try:
            return self._call(api.cuGraphAddChildGraphNode, graph, after, len(after), child)
        finally:
            self._call(api.cuGraphDestroy, child)  # the node has a copy

    def add_programmatic_edge(self, graph: Handle, earlier: Handle, later: Handle) -> None:
        """Lets `later` start when `earlier` says so, or ends. It must then wait by itself."""
        edge = self.api.CUgraphEdgeData()
        edge.from_port = self.api.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = self.api.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
        # CUDA 13 gave the plain name to the call that CUDA 12 marks with _v2.
        add = getattr(self.api, "cuGraphAddDependencies_v2", self.api.cuGraphAddDependencies)
        self._call(add, graph, [earlier], [later], [edge], 1)

    def instantiate(self, graph: Handle) -> Handle:
        executable = self._call(self.api.cuGraphInstantiate, graph, 0)
        self._call(self.api.cuGraphUpload, executable, self.stream)
        return executable

    def update_node(self, executable: Handle, node: Handle, call: KernelCall) -> None:
        parameters = self._node_parameters(call)
        self._call(self.api.cuGraphExecKernelNodeSetParams, executable, node, parameters)

    def launch_graph(self, executable: Handle) -> None:
        self._call(self.api.cuGraphLaunch, executable, self._stream)

    def destroy_graph(self, graph: Handle, executable: Handle | None) -> None:
        """Replays already queued still finish."""
        if executable is not None:
            self._call(self.api.cuGraphExecDestroy, executable)
        self._call(self.api.cuGraphDestroy, graph)
