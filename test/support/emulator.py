"""A GPU without a GPU: a backend that runs CUDA C and Triton programs on the host.

It is stricter than a GPU. Fresh memory holds NaN bytes, and a kernel may touch only the buffers
that it was given.
"""

import bisect
import collections
import contextlib
import ctypes
import threading

import numpy as np

from minigrad import Tensor
from minigrad.codegen.program import Target
from minigrad.device import Device
from minigrad.dtype import to_dtype
from minigrad.engine.cell import Cell
from minigrad.helpers import Context, getenv
from minigrad.ir.node import stored
from minigrad.runtime.backend import Call, LaunchList, check_arguments
from minigrad.runtime.buffer import Buffer
from minigrad.runtime.cuda.backend import MOST_POINTERS, check_resources
from minigrad.runtime.cuda.compiler import compile_cubins
from minigrad.runtime.cuda.seats import seating
from minigrad.runtime.errors import DeviceError
from minigrad.runtime.host import HostBackend

from . import emulator_cuda

H100 = Target("cuda", 132, 90, 232448)
A100 = Target("cuda", 108, 80, 166912)

_QUARANTINE_BYTES, _QUARANTINE_BUFFERS = 256 << 20, 512
_lock = threading.RLock()  # the fibers and Triton's interpreter are one for the process


class Emulator(HostBackend):
    """`ran` lists the latest programs launched. `target` may be changed between tests.

    With `compile_too` (EMULATE_COMPILE=1) each program is also compiled for real: for the target,
    where it must fit, for sm_90, and for sm_80 unless it uses dependent launch.
    """

    records_calls = True

    def __init__(self, name="CUDA", target=H100, memory_bytes=16 << 30):
        self.memory_bytes = memory_bytes
        self.compile_too = bool(getenv("EMULATE_COMPILE"))
        self.ran = collections.deque(maxlen=100_000)
        self._starts, self._ends = [], {}  # of the live buffers
        self._quarantine, self._quarantined_bytes = collections.deque(), 0
        self._compiled, self._seatings = set(), {}
        super().__init__(name, target)
        self.allocator.pooled, self.allocator.idle_limit = False, 0

    def memory_info(self):
        used = self.allocator.reserved_bytes if self._ends else 0
        return self.memory_bytes - used, self.memory_bytes

    def allocate(self, nbytes):
        with _lock:
            return super().allocate(nbytes)

    def release(self, address, nbytes):
        self.allocator.release(address)  # takes effect under the lock, at the next use

    def _reserve(self, nbytes):
        if nbytes > self.memory_info()[0]:
            raise MemoryError
        address = super()._reserve(nbytes)
        ctypes.memset(address, 0xFF, nbytes)
        bisect.insort(self._starts, address)
        self._ends[address] = address + nbytes
        return address

    def _free(self, address):
        """Addresses stay unused for a while, so that a use after release is an error."""
        del self._starts[bisect.bisect_left(self._starts, address)], self._ends[address]
        self._quarantine.append(self._segments.pop(address))
        self._quarantined_bytes += self._quarantine[-1].nbytes
        while (
            self._quarantined_bytes > _QUARANTINE_BYTES
            or len(self._quarantine) > _QUARANTINE_BUFFERS
        ):
            self._quarantined_bytes -= self._quarantine.popleft().nbytes

    def _end_of_buffer(self, user, address, nbytes=0):
        with _lock:
            self.allocator.trim()
            position = bisect.bisect_right(self._starts, address)
            end = self._ends[self._starts[position - 1]] if position else -1
        if address + nbytes > end:
            raise DeviceError(f"{user}: no live buffer has {nbytes or 'any'} bytes at {address:#x}")
        return end

    def write(self, address, data):
        self._end_of_buffer("write", address, data.nbytes)
        super().write(address, data)

    def read(self, address, into):
        self._end_of_buffer("read", address, into.nbytes)
        super().read(address, into)

    def read_ahead(self, address, into, queue_more):
        self.read(address, into)
        queue_more()

    def copy(self, destination, source, nbytes):
        for address in (destination, source):
            self._end_of_buffer("copy", address, nbytes)
        super().copy(destination, source, nbytes)

    def prepare(self, programs):
        emulator_cuda.kernels.prepare([each for each in programs if each.language == "cuda"])
        if self.compile_too and (
            fresh := [each for each in programs if each not in self._compiled]
        ):
            cubins = compile_cubins(fresh, self.target.capability)
            for program, cubin in zip(fresh, cubins, strict=True):
                check_resources(program, cubin, self.target)
            compile_cubins([each for each in fresh if not each.dependent_launch], 80)
            compile_cubins(fresh, 90)
            self._compiled.update(fresh)

    def launch(self, program, addresses):
        check_arguments(program, addresses)
        self._check_limits(program)
        self.prepare([program])
        if program.seated:
            if (blocks := program.grid[0]) not in self._seatings:
                self._seatings[blocks] = seating(self, blocks, [range(0, blocks, 2)])
            addresses = (*addresses, self._seatings[blocks].address)
        lowest = {}  # by the end of a buffer, the lowest pointer into it
        for address in sorted(addresses):
            lowest.setdefault(self._end_of_buffer(program.name, address), address)
        ranges = np.array([(start, end) for end, start in lowest.items()], np.uint64)
        self.ran.append(program)
        if program.language == "triton":
            from .emulator_triton import run
        else:
            run = emulator_cuda.run
        with _lock:
            run(program, addresses, ranges.reshape(-1, 2))

    def _check_limits(self, program):
        for what, wanted, most in (
            ("threads", program.threads, 1024),
            ("blocks along x", program.grid[0], 2**31 - 1),
            ("blocks along y or z", max(program.grid[1:]), 65535),
            ("bytes of shared memory", program.scratch_bytes, self.target.shared_bytes),
            ("pointers", len(program.parameters), MOST_POINTERS),
        ):
            if wanted > most:
                raise DeviceError(f"{program.name} takes {wanted} {what}; a GPU allows {most}")

    def graph(self, launches):
        self.prepare([each.program for each in launches if not isinstance(each, Call)])
        return _Graph(self, launches)


class _Graph(LaunchList):
    def replay(self):
        for launch in self._launches:
            launch.queue() if isinstance(launch, Call) else self._backend.launch(*launch)


def install(target=H100, default=False):
    """Makes CUDA, CUDA:1 and so on emulators for the rest of the process, and returns the first.

    From a script: `PYTHONPATH=.:test`, then `from support.emulator import install`.
    """
    Device.best  # noqa: B018  (settled first, or it would take the emulator for a GPU)
    if not isinstance(Device.opened.get("CUDA"), Emulator):
        for name in [name for name in Device.opened if name.startswith("CUDA")]:
            del Device.opened[name]
    Device.openers["CUDA"] = lambda name: Emulator(name, target)
    Device["CUDA"].target = target
    if default:
        Device.DEFAULT = "CUDA"
    return Device["CUDA"]


@contextlib.contextmanager
def targeting(device, target):
    """Makes `device` the default, and has its kernels written for `target`."""
    backend = Device[device]
    own, backend.target = backend.target, target
    try:
        with Context(DEV=device):
            yield
    finally:
        backend.target = own


def unfilled(*shape, dtype):
    """A stored tensor that takes no memory, for work that is scheduled and not run."""
    node = stored(None, to_dtype(dtype), shape, Device.DEFAULT)
    node.buffer = Buffer(Device.default, node.nbytes)
    return Tensor._over(Cell(node))
