"""Devices, buffers and the allocator."""

import copy
import gc
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from support.handwritten import python

from minigrad.codegen.program import ALIGNMENT
from minigrad.device import Device, is_dtype_supported
from minigrad.dtype import dtypes
from minigrad.helpers import Context, GlobalCounters, SettingError
from minigrad.runtime.allocator import Allocator
from minigrad.runtime.buffer import Buffer
from minigrad.runtime.host import NumpyBackend

MIB = 1 << 20


@pytest.fixture(params=["CPU", "NUMPY", "CUDA"])
def backend(request):
    return Device[request.getfixturevalue("gpu") if request.param == "CUDA" else request.param]


def test_device_names():
    names = [Device.canonicalize(name) for name in ("cuda:0", "cpu", "CPU:01", None)]
    assert names == ["CUDA", "CPU", "CPU:1", Device.DEFAULT]
    assert Device["cpu:0"] is Device["CPU"] is not Device["CPU:1"]
    assert {"CPU", "NUMPY"} <= set(Device.get_available_devices())
    assert is_dtype_supported(dtypes.bfloat16, "CPU")
    for name in ("METAL", "CPU:x", "CPU:-1", "CPU:", ""):
        with pytest.raises(ValueError, match=f"unknown device '{name}'"):
            Device[name]


def test_the_default_device_follows_the_settings():
    before = Device.DEFAULT
    with Context(DEV="numpy"):
        assert Device.DEFAULT == "NUMPY"
        with Context(CUDA=1):
            assert Device.DEFAULT == "CUDA"
        Device.DEFAULT = "cpu:1"
        assert Device.default is Device["CPU:1"]
    assert Device.DEFAULT == before
    for settings in ({"DEV": "METAL"}, {"CPU": 1, "CUDA": 1}):
        with Context(**settings), pytest.raises(SettingError):
            Device.canonicalize(None)


def test_a_context_overrides_the_environment():
    script = """
        from minigrad.device import Device
        from minigrad.helpers import Context
        print(Device.DEFAULT)
        for settings in ({"CPU": 1}, {"DEV": "NUMPY"}):
            with Context(**settings):
                print(Device.DEFAULT)
    """
    assert python(script, CUDA="1").stdout.split() == ["CUDA", "CPU", "NUMPY"]


@pytest.mark.parametrize(
    "array",
    [
        np.zeros((0, 3), np.float32),
        np.array(True),
        np.arange(12).reshape(3, 4).T,
        np.arange(5, dtype=">i4"),
        np.arange(5).astype(ml_dtypes.bfloat16),
        np.arange(30_001, dtype=np.int32),
        np.arange(10_000_001, dtype=np.int32),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_a_buffer_keeps_the_values_it_was_given(backend, array):
    source = array.copy(order="K")
    buffer = Buffer.from_host(backend, source)
    source[...] = 0
    other = Buffer(backend, buffer.nbytes)
    backend.copy(other.address, buffer.address, buffer.nbytes)
    assert buffer.address % ALIGNMENT == 0 and buffer.address != other.address
    assert (other.read(np.dtype(array.dtype.type), array.shape) == array).all()


def test_a_buffer_is_allocated_late_and_released_with_its_last_reference(backend):
    gc.collect()
    before = GlobalCounters.mem_used
    buffer = Buffer(backend, 1000)
    assert GlobalCounters.mem_used == before and not buffer.is_allocated
    assert buffer.address == buffer.address and GlobalCounters.mem_used == before + 1000
    with pytest.raises(ValueError, match="1004 bytes"):
        buffer.read(np.float32, (251,))
    reference = weakref.ref(buffer)
    del buffer
    assert reference() is None and GlobalCounters.mem_used == before


def test_a_failed_load_can_be_tried_again(backend):
    results = [np.arange(4, dtype=np.int8), np.zeros(5, np.int8)]
    buffer = Buffer.deferred(backend, 4, results.pop)
    with pytest.raises(ValueError, match="expected 4 bytes, but loaded 5"):
        buffer.read(np.int8, (4,))
    for _ in range(2):
        assert buffer.read(np.int8, (4,)).tolist() == [0, 1, 2, 3]


def test_copies_own_their_memory(backend):
    buffer = Buffer.from_host(backend, np.arange(3))
    for twin in (copy.copy(buffer), copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))):
        assert twin.address != buffer.address and twin.read(int, (3,)).tolist() == [0, 1, 2]


@pytest.mark.parametrize("nbytes", [1 << 50, 1 << 70])
def test_running_out_of_memory_leaves_the_device_usable(backend, nbytes):
    with pytest.raises(MemoryError, match=f"{backend.name} is out of memory.*GiB.*is free"):
        backend.allocate(nbytes)
    assert Buffer.from_host(backend, np.array(7)).read(int, ()) == 7


class Memory:
    """A device that only counts."""

    def __init__(self, capacity, idle_limit=1 << 40):
        self.capacity, self.segments, self.reservations = capacity, {}, 0
        self.allocator = Allocator("TOY", self.reserve, self.segments.pop, self.info, idle_limit)

    def info(self):
        return self.capacity - sum(self.segments.values()), self.capacity

    def reserve(self, nbytes):
        if nbytes > self.info()[0]:
            raise MemoryError
        self.reservations += 1
        self.segments[self.reservations << 40] = nbytes
        return self.reservations << 40


@pytest.mark.parametrize("bits", [16, 4])
def test_a_large_model_takes_little_more_than_its_weights(bits):
    matrices = [4096 * 4096] * 4 + [4096 * 11008] * 3
    block = [count * bits // 8 for count in matrices] + [8192] * 2
    block += [count // 64 for count in matrices] * 2 if bits == 4 else []
    sizes = block * 32 + [32000 * 4096 * 2] * 2
    allocator = Memory(1 << 40).allocator
    for size in sizes:
        allocator.allocate(size)
    assert sum(sizes) <= allocator.reserved_bytes < 1.01 * sum(sizes)


def test_garbage_and_the_cache_are_freed_before_giving_up():
    memory = Memory(100 * MIB)
    allocator = memory.allocator
    for size in (100, 30 * MIB, 100, 30 * MIB):
        allocator.release(allocator.allocate(size))
    assert memory.reservations == 2

    def cycle():
        return cycle

    weakref.finalize(cycle, allocator.release, allocator.allocate(40 * MIB))
    cycle.itself, cycle = cycle, None
    allocator.allocate(96 * MIB)
    with pytest.raises(MemoryError, match="5.00 MiB; minigrad holds 96.00 MiB, and 4.00 MiB of"):
        allocator.allocate(5 * MIB)


def test_live_blocks_never_overlap_across_threads():
    memory = Memory(1 << 40, idle_limit=20 * MIB)
    allocator = memory.allocator

    def churn(seed):
        generator, live = random.Random(seed), []
        for _ in range(3000):
            size = int(2 ** generator.uniform(0, 23))
            live.append((allocator.allocate(size), size))
            if len(live) > 50:
                allocator.release(live.pop(generator.randrange(50))[0])
        return live

    with ThreadPoolExecutor(4) as pool:
        live = sorted(block for blocks in pool.map(churn, range(4)) for block in blocks)
    for (address, size), (following, _) in zip(live, [*live[1:], (1 << 99, 0)], strict=True):
        segment = address >> 40 << 40
        assert address + size <= min(following, segment + memory.segments[segment])
        allocator.release(address)
    allocator.trim()
    assert not memory.segments and allocator.reserved_bytes == allocator.idle_bytes == 0


def test_the_hosts_cache_is_bounded():
    backend = NumpyBackend("NUMPY")
    backend.allocator.idle_limit = 20 * MIB
    buffers = [Buffer(backend, size * MIB) for size in range(2, 20)]
    assert all(buffer.address for buffer in buffers)
    del buffers
    assert 0 < backend.allocator.reserved_bytes <= 20 * MIB


def test_without_the_pool_sizes_are_exact(monkeypatch):
    monkeypatch.setenv("MEMORY_POOL", "0")
    memory = Memory(MIB)
    memory.allocator.release(memory.allocator.allocate(13))
    memory.allocator.allocate(13), memory.allocator.allocate(7)
    assert memory.segments == {2 << 40: 13, 3 << 40: 7}
