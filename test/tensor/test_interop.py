"""Memory shared with NumPy, PyTorch and PyCUDA."""

import gc
import weakref

import numpy as np
import pytest
import torch
from support.handwritten import python

from minigrad import Tensor, TinyJit, dtypes

VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "rows": lambda x: x[1:],
    "strided": lambda x: x[1::2, 1::3],
    "element": lambda x: x[1, 1],
}


def numbers():
    return np.arange(35, dtype=np.float32).reshape(5, 7)


def write(tensor):
    tensor.assign(tensor * -2).realize()


@pytest.mark.parametrize("view", VIEWS)
def test_writes_show_on_both_sides(view):
    view, expected = VIEWS[view], torch.tensor(numbers())
    view(expected).mul_(-2).add_(1)

    theirs = torch.tensor(numbers())
    borrowed = Tensor.from_dlpack(view(theirs), copy=False)
    write(borrowed)
    view(theirs).add_(1)
    assert theirs.tolist() == expected.tolist() and borrowed.tolist() == view(expected).tolist()

    for borrow in (torch.from_dlpack, np.from_dlpack, np.asarray):
        ours = Tensor(numbers(), "CPU")
        lent = borrow(view(ours))
        write(view(ours))
        assert lent.tolist() == view(torch.tensor(numbers()) * -2).tolist()
        if borrow is not np.from_dlpack:  # some releases make that read-only
            lent += 1
            assert ours.tolist() == expected.tolist()


@pytest.mark.parametrize("name", [dtype.name for dtype in dtypes.all])
def test_every_dtype_goes_there_and_back(name):
    theirs = torch.tensor([1, 0, 1]).to(getattr(torch, name))
    ours = Tensor.from_dlpack(theirs)
    back = torch.from_dlpack(ours)
    assert (ours.dtype.name, back.dtype, back.data_ptr()) == (name, theirs.dtype, theirs.data_ptr())


def test_any_address_and_strides_suit_the_kernels():
    memory = np.random.default_rng(0).normal(size=64 * 64 + 1).astype(np.float32)
    odd = memory[1:].reshape(64, 64)
    x = Tensor.from_dlpack(odd)
    np.testing.assert_allclose((x @ x.T).numpy(), odd @ odd.T, atol=1e-4)
    assert (Tensor.from_dlpack(odd[::-1, ::-2]) + 0).tolist() == odd[::-1, ::-2].tolist()
    assert Tensor.from_dlpack(torch.ones(3).expand(2, 3)).sum().item() == 6
    assert torch.from_dlpack(x[::-1]).tolist() == odd[::-1].tolist()
    assert torch.from_dlpack(Tensor.from_dlpack(np.ones((0, 2)))).shape == (0, 2)


def test_the_memory_lives_as_long_as_either_side_needs_it():
    array = numbers()
    alive, ours = weakref.ref(array), Tensor.from_dlpack(array)
    lent = torch.from_dlpack(ours)
    del array, ours
    gc.collect()
    assert alive() is not None and lent.tolist() == numbers().tolist()
    del lent
    gc.collect()
    assert alive() is None


def test_copies_and_refusals():
    x = Tensor([1.0, 2.0], "CPU")
    earlier = x + 1
    np.array(x)[0] = np.from_dlpack(x, copy=True)[0] + 8
    np.asarray(x)[1] = 7
    assert (x.tolist(), earlier.tolist()) == ([1, 7], [2, 3])
    frozen = numbers()
    frozen.flags.writeable = False
    write(Tensor.from_dlpack(frozen))
    assert frozen.tolist() == numbers().tolist()
    capsule = numbers().__dlpack__()
    assert Tensor.from_dlpack(capsule).shape == (5, 7)
    for error, message, attempt in (
        (BufferError, "read-only", lambda: Tensor.from_dlpack(frozen, copy=False)),
        (ValueError, "without a copy", lambda: np.asarray(x[::-1], copy=False)),
        (ValueError, "already used", lambda: Tensor.from_dlpack(capsule)),
        (TypeError, "no dtype", lambda: Tensor.from_dlpack(np.ones(2, np.complex64))),
        (TypeError, "a list has no", lambda: Tensor.from_dlpack([1])),
        (TypeError, "no CUDA array", lambda: Tensor.from_cuda_array(x)),
    ):
        with pytest.raises(error, match=message):
            attempt()


def test_a_replay_reads_and_writes_shared_memory():
    source, target = np.zeros(3, np.float32), np.zeros(3, np.float32)
    x, y = Tensor.from_dlpack(source), Tensor.from_dlpack(target)
    step = TinyJit(lambda: y.assign(x * 2).realize())
    for number in range(4):
        source[:] = number
        step()
        assert target.tolist() == [2 * number] * 3


@pytest.mark.gpu
def test_gpu_memory_and_streams_are_shared_with_pytorch():
    if not torch.cuda.is_available():
        pytest.skip("needs a build of PyTorch for CUDA")
    increment = TinyJit(lambda x: x.assign(x + 1).realize())
    ours = Tensor(np.zeros(1 << 27, np.float32))
    for _ in range(3):
        increment(ours)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(50):  # long enough to be still running when it is lent
            increment(ours)
        lent = torch.from_dlpack(ours)
        assert lent[-1].item() == 53 and lent.data_ptr() == ours._cell.node.buffer.address
        torch.cuda._sleep(100_000_000)
        lent.fill_(7)
        assert Tensor.from_dlpack(lent[-4:]).tolist() == [7] * 4

    torch.cuda._sleep(100_000_000)
    lent.fill_(9)  # on the default stream, which needs no sharing again
    assert ours[-1].item() == 9

    theirs, expected = torch.tensor(numbers()).cuda(), torch.tensor(numbers())
    for borrow in (Tensor.from_dlpack, Tensor.from_cuda_array):
        borrowed = borrow(theirs[1::2, 1::3])
        write(borrowed)
        expected[1::2, 1::3] *= -2
        lent = torch.as_tensor(Tensor.from_dlpack(theirs), device="cuda")
        assert lent.tolist() == expected.tolist() and lent.data_ptr() == theirs.data_ptr()
    halves = Tensor(numbers(), dtype="bfloat16")
    assert torch.from_dlpack(halves.T).tolist() == numbers().T.tolist()


@pytest.mark.gpu
def test_a_gpuarray_and_a_tensor_share_memory():
    pytest.importorskip("pycuda")
    script = """
        import numpy as np, pycuda.autoprimaryctx
        from pycuda.gpuarray import GPUArray, to_gpu
        from minigrad import Tensor, TinyJit

        theirs = to_gpu(np.arange(4, dtype=np.float32))
        ours = Tensor.from_cuda_array(theirs)
        step = TinyJit(lambda x: x.assign(x * 2).realize())
        for _ in range(3):
            step(ours)
        ours.numpy()
        print(theirs.get().tolist())

        ours = Tensor(np.ones(4, np.float32))
        about = ours.__cuda_array_interface__
        lent = GPUArray(about["shape"], about["typestr"], gpudata=about["data"][0], base=ours)
        lent.set(theirs.get() + 1)
        print(ours.tolist())
    """
    printed = python(script, DEV="CUDA", CUDA_DRIVER="pycuda").stdout
    assert printed == "[0.0, 8.0, 16.0, 24.0]\n[1.0, 9.0, 17.0, 25.0]\n"
