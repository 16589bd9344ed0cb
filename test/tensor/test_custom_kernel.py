"""Kernels that users write, as operations of the graph."""

import numpy as np
import pytest
import triton
import triton.language as tl

from minigrad import Context, CustomKernel, Tensor, TinyJit
from minigrad.runtime.cuda.compiler import compile_cubin
from minigrad.runtime.errors import CompileError

C = """void blend(float *out, const float *x, const float *y, long begin, long end) {
    for (long i = begin; i < end; i++) out[i] = GAIN * x[i] * y[i];
}"""
CUDA = """
extern "C" __global__ void blend(float *out, const float *__restrict__ x, const float *y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < N) out[i] = GAIN * x[i] * y[i];
}"""
BLOCK = tl.constexpr(128)


@triton.jit
def product(x, y):
    return x * y


@triton.jit
def blend(out, x, y, N, GAIN: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, GAIN * product(tl.load(x + i, i < N), tl.load(y + i, i < N)), i < N)


SOURCES = {"c": C, "cuda": CUDA, "triton": blend}


def operation(language, differentiable=True):
    def apply(x, y):
        return kernel(x, y, constants={"N": x.numel(), "GAIN": 0.5})

    def gradient(grad, out, x, y):
        return apply(grad, y), apply(grad, x)

    sources = {language: SOURCES[language]}
    kernel = CustomKernel("blend", **sources, gradient=gradient if differentiable else None)
    return apply


@pytest.mark.parametrize("language", SOURCES)
def test_values_and_gradients_inside_one_graph(language, gpu):
    apply, device = operation(language), "CPU" if language == "c" else gpu

    @TinyJit
    def step(x, y):
        out = apply(apply(x, x), y.T + 1)
        return out, *out.sum().gradient(x, y)

    for seed in range(4):
        x, y = np.random.default_rng(seed).normal(size=(2, 15, 15)).astype(np.float32)
        found = step(Tensor(x, device), Tensor(y, device))
        expected = x * x * (y.T + 1) / 4, x * (y.T + 1) / 2, (x * x).T / 4
        for actual, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(actual.numpy(), wanted, rtol=1e-5, atol=1e-6)
    assert len(step.captures[0].replay.segments) == 1


def test_constants_as_inputs_and_assigning_over_an_input():
    x = Tensor([1.0, 2.0], "CPU").realize()
    with Context(CHECK_KERNELS=1):
        x.assign(operation("c")(x, Tensor.full((2,), 6.0, device="CPU")))
        assert x.tolist() == [3, 6]


def program(language, x):
    return operation(language)(x, x).node.arg.program


def test_gpu_sources_compile_and_wrong_pointers_do_not(gpu):
    x = Tensor.ones(300, device=gpu)
    for language in ("cuda", "triton"):
        assert "st.global" in compile_cubin(program(language, x), 90).ptx
    with pytest.raises(CompileError, match="blend must take pointers to float64, float64"):
        compile_cubin(program("cuda", x.cast("float64")), 90)
    with pytest.raises(CompileError, match="blend must take pointers to float16, float16"):
        compile_cubin(program("cuda", x.half()), 90)
    one_input = CustomKernel("blend", cuda=CUDA)(x, constants={"N": 1, "GAIN": 1})
    with pytest.raises(CompileError, match="must take pointers"):
        compile_cubin(one_input.node.arg.program, 90)


def test_mistakes_are_named():
    x, apply = Tensor([1.0], "CPU", requires_grad=True), operation("c", differentiable=False)
    whole, half = Tensor([1], "CPU"), Tensor([1], "CPU", "float16")
    for error, message, attempt in (
        (RuntimeError, "blend has no gradient", lambda: apply(x, x).sum().backward()),
        (RuntimeError, "no source for the device", lambda: operation("cuda")(x, x)),
        (CompileError, "incompatible pointer", lambda: apply(whole, whole).item()),
        (CompileError, "incompatible pointer", lambda: apply(half, half).item()),
        (TypeError, "numbers go in `constants`", lambda: apply(x, 2)),
        (ValueError, "not a function's name", lambda: CustomKernel("a b", c=C)),
        (
            ValueError,
            "a name and a number",
            lambda: CustomKernel("f", c=C)(x, constants={"N": "x"}),
        ),
    ):
        with pytest.raises(error, match=message):
            attempt()
