"""One case of the sweep: its random choices, its data, and how its results are judged."""

import contextlib
import random
from typing import NamedTuple

import torch

from minigrad import Context, Device, Tensor
from minigrad.quant.api import to_config

# The least that is allowed, as a share of the largest element and of the norm. Triton cuts
# operands to TF32 where cuBLAS rounds them, so those errors add up from layer to layer.
_ROUNDING = {"float32": 3e-5, "tf32": 2**-6, "float16": 2**-9, "bfloat16": 2**-6}
_OVER_PYTORCH = 3  # times its own error in the same type


class Input(NamedTuple):
    shape: tuple
    scale: float = 1.0  # of normal values
    below: int | None = None  # whole numbers instead
    quantized: str | None = None


def normal(*shape, scale=1.0):
    return Input(shape, scale)


class Trial:
    def __init__(self, seed, number, small=False, turn=0):
        self.turn = turn  # how many cases of its family come before it
        self.random, self.small = random.Random(f"{seed} {number}"), small
        self.precision = self.pick(*["bfloat16", "float16"] * 4, "float32", "tf32")
        self.dtype = "float32" if self.precision == "tf32" else self.precision
        self.seed, self.description = self.random.getrandbits(31), ""
        self.device = "cuda" if Device.DEFAULT == "CUDA" and torch.cuda.is_available() else "cpu"

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def size(self, size):
        """As it is, or in a small run one that the emulator can take."""
        return size % 47 + 32 if self.small and size > 80 else size

    def count(self, most):
        """Of rows or tokens: as often a round number as any other, and spread over all scales."""
        count = int(2 ** self.random.uniform(0, 1) * max(most, 2) ** self.random.random() ** 0.5)
        unit = self.pick(1, 1, 64, 1 << count.bit_length() - 1)
        return self.size(max(min(count // unit * unit or count, most), 1))

    def describe(self, text):
        self.description = f"{text}, {self.precision}"

    @contextlib.contextmanager
    def precise(self, precision):
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        torch.backends.cudnn.allow_tf32 = precision == "tf32"
        with Context(ALLOW_TF32=int(precision == "tf32")):
            yield

    def ours(self, data):
        """A copy in minigrad's own memory, between guards."""
        if self.device == "cuda":
            return Tensor.from_dlpack(data.detach()).clone().realize()
        return Tensor.from_dlpack(data.detach().clone()).to(Device.DEFAULT).clone().realize()

    def theirs(self, tensor):
        return torch.from_dlpack(tensor if self.device == "cuda" else tensor.to("CPU")).clone()

    def data(self, spec):
        """The same values for minigrad and for PyTorch."""
        if spec.below:
            data = torch.randint(spec.below, spec.shape, device=self.device)
            return self.ours(data.int()), data
        data = torch.randn(spec.shape, device=self.device) * spec.scale
        tensor = self.ours(data := data.to(getattr(torch, self.dtype)))
        if spec.quantized:
            tensor = to_config(spec.quantized).quantize(tensor).realize()
            original, data = data.float(), self.theirs(tensor.dequantize())
            assert (data - original).norm() < 0.6 * original.norm(), "quantizing lost the weights"
        return tensor, data

    def dropout_mask(self, shape, rate):
        """What minigrad's first dropout of that shape keeps, times its scale."""
        Tensor.manual_seed(self.seed)
        with Tensor.train():
            return self.theirs(Tensor.ones(*shape).dropout(rate) != 0) / (1 - rate)

    def compare(self, ours, theirs, *specs, gradients=False):
        """Both functions take the inputs and give one result."""
        torch.manual_seed(self.seed)
        tensors, arrays = zip(*map(self.data, specs), strict=True)
        wanted = [i for i, each in enumerate(specs) if not (each.below or each.quantized)]
        wanted = wanted if gradients else []
        with self.precise(self.precision), Tensor.train():
            Tensor.manual_seed(self.seed)
            found = [ours(*tensors)]
            if wanted:
                upstream, same = self.data(Input(found[0].shape))
                upstream = upstream.cast(found[0].dtype)
                targets = [tensors[i] for i in wanted]
                found += found[0].gradient(*targets, gradient=upstream, materialize_grads=True)
            Tensor.realize(*found)

        def reference(dtype):
            inputs = [each.to(dtype) if each.is_floating_point() else each for each in arrays]
            leaves = [inputs[i].requires_grad_() for i in wanted]
            result = theirs(*inputs)
            if not wanted:
                return [result]
            slopes = torch.autograd.grad(result, leaves, same.to(result), materialize_grads=True)
            return [result, *slopes]

        self.judge(["the result", *(f"gradient {i}" for i in wanted)], found, reference)

    def judge(self, names, found, reference):
        """`reference` gives PyTorch's results in a dtype."""
        Device.default.synchronize()  # or PyTorch would report a fault of ours as its own
        with self.precise(self.precision):
            peers = [each.detach() for each in reference(getattr(torch, self.dtype))]
        with self.precise("float32"):
            exact = peers if self.precision == "float32" else reference(torch.float32)
        for name, tensor, peer, wanted in zip(names, found, peers, exact, strict=True):
            assert tensor.shape == wanted.shape, f"{name} has shape {tensor.shape}"
            wanted = wanted.detach().float()
            error, own = (self.theirs(tensor).float() - wanted).abs(), (peer.float() - wanted).abs()
            for measure in (torch.max, torch.linalg.norm):
                size = measure(wanted.abs()).item()
                allowed = max(_OVER_PYTORCH * measure(own).item(), _ROUNDING[self.precision] * size)
                if not (ours := measure(error).item()) <= allowed + 1e-6:
                    worst = torch.unravel_index(error.nan_to_num(1e30).argmax(), error.shape)
                    raise AssertionError(
                        f"{name} is off by {ours:.3g} in a {measure.__name__} of {size:.3g}, where "
                        f"{allowed:.3g} is allowed; most at {[int(each) for each in worst]}"
                    )
