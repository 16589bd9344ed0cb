"""The emulator must notice the mistakes that a GPU would hide, or punish only sometimes."""

import dataclasses

import numpy as np
import pytest
from support.emulator import Emulator
from support.handwritten import cuda, run, triton

from minigrad.runtime.buffer import Buffer
from minigrad.runtime.errors import CompileError, DeviceError

ONES = np.ones(37, np.float32)
COPY = cuda("a[threadIdx.x] = b[threadIdx.x] + 1;", threads=37)


@pytest.fixture
def emulator():
    return Emulator()


@pytest.mark.parametrize(
    "program, message",
    [
        (cuda("a[0] = b[37];"), "out-of-bounds read of 4 bytes, at byte 148 of pointer 1"),
        (cuda("a[-1] = 0;"), "out-of-bounds write of 4 bytes, at byte -4 of pointer 0"),
        (cuda("*(float4 *)a = ((float4 *)b)[9];"), "out-of-bounds read of 16 bytes"),
        (cuda("*(float4 *)a = *(float4 *)(b + 1);"), "misaligned access on line 2"),
        (cuda("*(float4 *)(a + 2) = make_float4(1, 2, 3, 4);"), "misaligned access"),
        (cuda("__shared__ float s[4]; s[threadIdx.x] = 1;", threads=5), "array index.*thread 4"),
        (cuda("extern __shared__ float s[]; s[4] = 1;", scratch_bytes=16), "16 of shared memory"),
        (cuda("a[0] = 1 / ((int)b[0] - 1);"), "division by zero"),
        (cuda("if (threadIdx.x) __syncthreads(); else __syncwarp();", threads=2), "deadlock"),
        (dataclasses.replace(COPY, threads=64), "launch_bounds"),
        (dataclasses.replace(COPY, grid=(1, 70000, 1)), "70000 blocks"),
        (triton("tl.store(a, tl.sum(tl.load(b + tl.arange(0, 64))))"), "read at byte 148 of"),
        (triton("tl.store(a - 1, 0.0)"), "out-of-bounds write at byte -4 of pointer 0"),
        (triton("tl.atomic_add(a + 37, 1.0)"), "out-of-bounds atomic"),
        (triton("tl.multiple_of(tl.arange(0, 8) + 4, 8)"), "multiple_of"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.language,
)
def test_faults_are_reported_and_the_device_goes_on(emulator, program, message):
    with pytest.raises(DeviceError, match=message):
        run(emulator, program, ONES, ONES)
    assert (run(emulator, COPY, ONES, ONES) == 2).all()
    assert emulator.ran[-1] is COPY


@pytest.mark.parametrize(
    "program",
    [
        cuda("__shared__ float s[2]; s[threadIdx.x] = 1; a[0] += s[1 - threadIdx.x];", threads=2),
        cuda("if (threadIdx.x == 0) a[0] = __shfl_sync(~0u, 1.0f, 1);", threads=2),
        triton("tl.store(a, tl.sum(tl.load(b + tl.arange(0, 64), tl.arange(0, 64) < 37)))"),
    ],
    ids=["missing barrier", "absent lane", "masked load"],
)
def test_undefined_values_are_nan(emulator, program):
    assert np.isnan(run(emulator, program, ONES, ONES)[0])


def test_fresh_memory_is_nan_and_released_memory_is_refused(emulator):
    buffer = Buffer(emulator, 148)
    assert np.isnan(buffer.read(np.float16, (74,))).all()
    address = buffer.address
    del buffer
    with pytest.raises(DeviceError, match="no live buffer"):
        emulator.launch(COPY, [address, address])


def test_float32_dots_lose_bits_unless_they_ask_not_to(emulator):
    body = """
        square = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        tl.store(a + square, tl.dot(tl.load(b + square), tl.load(b + square){}))
    """
    x = np.eye(16, dtype=np.float32) * np.float32(1 + 2**-12)
    assert run(emulator, triton(body.format("")), x, x)[0, 0] == 1
    assert run(emulator, triton(body.format(", input_precision='ieee'")), x, x)[0, 0] > 1


def test_compiling_too_refuses_what_only_the_host_accepts(emulator):
    program = cuda("a[0] = __builtin_bit_cast(float, (int)(long)__builtin_frame_address(0));")
    emulator.compile_too = False
    run(emulator, program, ONES, ONES)
    emulator.compile_too = True
    with pytest.raises(CompileError, match="NVRTC"):
        run(emulator, program, ONES, ONES)
