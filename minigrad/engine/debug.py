"""CHECK_KERNELS and CHECK_NAN: watch each kernel, and name the first that goes wrong."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from minigrad.dtype import dtypes
from minigrad.engine import execute
from minigrad.engine.execute import Step, operands, read_node
from minigrad.engine.findings import findings
from minigrad.helpers import ALLOW_TF32, CHECK_KERNELS, CHECK_NAN, Context
from minigrad.ir.interpreter import evaluate
from minigrad.ir.label import want_labels
from minigrad.ir.node import Node
from minigrad.ir.ops import Op
from minigrad.schedule.kernel import Kernel

Values = dict[Node, np.ndarray]


class KernelMismatch(ArithmeticError):
    """A kernel's result is not the interpreter's."""


def _kernels(step: Step, pointers: Sequence[int]) -> Iterator[tuple[Kernel, Values, list[int]]]:
    """Each kernel of a launch, the values that it is about to read, and where it writes."""
    written, read = iter(pointers[: step.written]), iter(pointers[step.written :])
    for kernel in step.kernels:
        addresses = [next(written) for _ in kernel.outputs]
        yield kernel, operands(kernel, addresses, [next(read) for _ in kernel.inputs]), addresses


def _origin(node: Node) -> str:
    return str(node.label or "a line that ran before the check was switched on")


def precision(node: Node) -> float:
    if not node.dtype.is_float:
        return 0.0
    coarse = ALLOW_TF32 and node.dtype is dtypes.float32
    return 2.0 ** -(10 if coarse else dtypes.finfo(node.dtype)[1])


def _wide(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64)


def _largest(x: np.ndarray) -> float:
    return np.abs(x[np.isfinite(x)]).max(initial=0)


def _sensitivity(node: Node, known: Values, wanted: np.ndarray) -> float:
    """How far the result moves when its inputs are rounded differently, as where sums cancel."""
    generator, shaken = np.random.default_rng(0), dict(known)
    moves = []
    for _ in range(3):
        for source, value in known.items():
            if source.dtype.is_float:
                noise = generator.uniform(-4, 4, value.shape) * precision(source)
                shaken[source] = (_wide(value) * (1 + noise)).astype(value.dtype)
        moves.append(_largest(_wide(evaluate([node], shaken)[0]) - _wide(wanted)))
    return max(moves)


def _compare(step: Step, node: Node, known: Values, found: np.ndarray) -> None:
    (wanted,) = evaluate([node], known)
    wrong = (found != wanted) & ((found == found) | (wanted == wanted))
    if wrong.any() and node.dtype.is_float:
        error = np.abs(_wide(found) - _wide(wanted))
        steps = 4 if node.dtype.is_half or ALLOW_TF32 else 64
        allowed = steps * precision(node) * _largest(_wide(wanted))
        if (wrong := wrong & ~(error <= allowed)).any():
            wrong &= ~(error <= allowed + 4 * _sensitivity(node, known, wanted))
    if wrong.any():
        place = tuple(np.argwhere(wrong)[0].tolist())
        raise KernelMismatch(
            f"CHECK_KERNELS: {step.name} on {step.device} differs from the interpreter in "
            f"{wrong.sum()} of {wrong.size} elements, first at {list(place)}: {found[place]}, not "
            f"{wanted[place]}. It computes {_origin(node)}"
        )


def _carriers(node: Node, known: Values, is_bad: Callable[..., np.ndarray]) -> list[Node]:
    """The sources that hand `node` a bad value."""
    values = evaluate(node.sources, known)
    carried = [is_bad(value) for value in values]
    if node.op is Op.WHERE:  # one in the branch that is not taken does no harm
        carried[1:] = carried[1] & values[0], carried[2] & ~values[0]
    return [each for each, bad in zip(node.sources, carried, strict=True) if bad.any()]


def _find_nan(step: Step, node: Node, known: Values, found: np.ndarray) -> None:
    """Follows a stored NaN back through the kernel, to the operation that made it."""
    if not node.dtype.is_float or not np.isnan(found).any():
        return
    while node not in known:
        if not (sources := _carriers(node, known, np.isnan)):
            cause = f"{node.op.name.lower()} makes a NaN"
            break
        user, node = node, sources[0]
    else:
        node, cause = user, "a tensor that already holds a NaN is read"
    raise FloatingPointError(f"CHECK_NAN: {cause} at {_origin(node)}, in kernel {step.name}")


def _find_infinity(step: Step, node: Node, known: Values, found: np.ndarray) -> None:
    """Follows a stored +inf back. One that the program wrote itself, like any -inf, is a mask."""
    if not node.dtype.is_float or not (found == np.inf).any():
        return
    # Attention marks the rows that see no key with an infinity.
    while node not in known and node.op not in (Op.CONSTANT, Op.ATTENTION):
        if not (sources := _carriers(node, known, np.isinf)):
            raise FloatingPointError(
                f"CHECK_NAN: {node.op.name.lower()} makes an infinity at {_origin(node)}, in "
                f"kernel {step.name}"
            )
        node = sources[0]


def _loss_scales(step: Step, pointers: Sequence[int]) -> list[tuple[Node, int]]:
    """Those that `step` is about to write."""
    homes = [scale.value._cell.home for scale in findings.loss_scales]
    stored = [(home, home.buffer.address) for home in homes if home is not None]
    return [each for each in stored if each[1] in pointers[: step.written]]


def _check(step: Step, pointers: Sequence[int], run: Callable[[], None]) -> None:
    generated = step.program and step.kernels[0].skeleton != "call"
    checks = [_compare] * bool(CHECK_KERNELS and generated)
    checks += [_find_nan, _find_infinity] * bool(CHECK_NAN)
    kernels = list(_kernels(step, pointers)) if checks and not findings.error else []
    scales = [(each, read_node(*each).item()) for each in _loss_scales(step, pointers)]
    run()
    # A scale of 1 cannot be what made a gradient overflow.
    findings.step_skipped |= any(1 <= read_node(*each).item() < old for each, old in scales)
    try:
        with np.errstate(all="ignore"):
            for (kernel, known, addresses), check in itertools.product(kernels, checks):
                for node, address in zip(kernel.outputs, addresses, strict=True):
                    check(step, node, known, read_node(node, address))
    except (KernelMismatch, FloatingPointError) as finding:
        findings.error = finding


def follow_settings() -> None:
    wanted = bool(CHECK_KERNELS or CHECK_NAN)
    if wanted != (_check in execute.observers):
        (execute.observers.append if wanted else execute.observers.remove)(_check)
        want_labels(__name__, wanted)


Context.listeners.append(follow_settings)
follow_settings()
