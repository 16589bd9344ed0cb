"""Starts a replay's first kernels before TinyJit has checked that the replay applies.

Checking a call and pointing the graph at its arguments take about 0.1 ms, as long as a whole layer
does on a GPU. These kernels write only temporaries, so a wrong guess wastes them and harms nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from minigrad.engine.execute import Step
from minigrad.runtime.devices import Device

_MOST_STEPS = 5
_SHORTEST, _ENOUGH, _LONGEST = 15e-6, 130e-6, 400e-6  # seconds


def _rough_seconds(step: Step) -> float:
    return max(step.operations / 6e14, step.nbytes / 2.5e12)


def leading_steps(steps: Sequence[Step], temporaries: Container[int], late: Container[int]) -> int:
    """How many steps can lead. `late` has the slots that are filled only once a replay is sure."""
    count, seconds = 0, 0.0
    for step in steps[: min(_MOST_STEPS, len(steps) - 1)]:
        harmless = all(slot in temporaries for slot in step.slots[: step.written])
        if not step.program or Device[step.device].target.kind != "cuda" or not harmless:
            break
        if any(slot in late for slot in step.slots) or seconds + _rough_seconds(step) > _LONGEST:
            break
        count, seconds = count + 1, seconds + _rough_seconds(step)
        if seconds >= _ENOUGH:
            break
    return count if seconds >= _SHORTEST else 0


def path_to(leaf: object, tree: Any) -> tuple[Any, ...]:
    """The keys that lead through lists, tuples and dicts to `leaf`."""
    stack: list[tuple[tuple[Any, ...], Any]] = [((), tree)]
    while stack[-1][1] is not leaf:
        path, item = stack.pop()
        if isinstance(item, list | tuple | dict):
            children = item.items() if isinstance(item, dict) else enumerate(item)
            stack += [((*path, key), child) for key, child in children]
    return stack[-1][0]


class Lead:
    def __init__(
        self,
        steps: Sequence[Step],
        addresses: Sequence[int],
        arguments: Mapping[int, tuple[Any, Any]],
        keys: Container[int],
    ) -> None:
        """`arguments` has, by slot, the path to each tensor argument and its captured buffer.
        `keys` has the slots of random keys."""
        used = {slot for step in steps for slot in step.slots}
        self.launches = [
            (Device[s.device].launcher(s.program), s.slots) for s in steps if s.program
        ]
        keyed = (i for i, step in enumerate(steps) if any(slot in keys for slot in step.slots))
        self.first_keyed = next(keyed, None)
        self.addresses = {slot: addresses[slot] for slot in used}
        self.arguments = [
            (slot, path, buffer.backend, buffer.nbytes)
            for slot, (path, buffer) in arguments.items()
            if slot in used
        ]

    def start(self, tree: Any, write_keys: Callable[[], None]) -> dict[int, int] | None:
        """Launches the steps if the arguments have the right sizes, and returns their pointers."""
        addresses = self.addresses
        try:
            for slot, path, backend, nbytes in self.arguments:
                item = tree
                for key in path:
                    item = item[key] if type(item) in (list, tuple, dict) else None
                buffer = item._cell.node.buffer
                if buffer.nbytes != nbytes or buffer.backend is not backend or item._view:
                    return None
                addresses[slot] = buffer.address
        except (AttributeError, LookupError, TypeError):
            return None
        for place, (launch, slots) in enumerate(self.launches):
            if place == self.first_keyed:
                write_keys()
            launch([addresses[slot] for slot in slots])
        return addresses
