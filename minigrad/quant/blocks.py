"""Runs one of a model's blocks alone, knowing nothing of what else a block is called with."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

from minigrad.quant.lockstep import intercepting
from minigrad.quant.recorder import Call
from minigrad.tensor import Tensor
from minigrad.walk import walk


class _Reached(BaseException):
    """Unwinds the model, with the tensor that was wanted."""


class Blocks:
    """The members of the list that holds the most layers. Each must feed the next."""

    def __init__(self, model: Any, layers: Iterable[str], call: Call) -> None:
        homes = [found[1] for name in layers if (found := re.match(r"(\D+?)\.\d+\.", name))]
        self.model, home = model, max(homes, key=homes.count, default=None)
        lists = walk(model, lambda value: isinstance(value, Tensor), every_path=True)
        members = next((each.value for each in lists if each.path.strip(".") == home), ())
        members = members if isinstance(members, list | tuple) else ()
        self.named = {f"{home}.{number}": block for number, block in enumerate(members)}
        if not members or not all(map(callable, members)) or not self._chained(call):
            raise ValueError(
                "the tuned method found no list of blocks that each take the one before's output; "
                "block_steps=0 does without"
            )

    def _chained(self, call: Call) -> bool:
        seen: list[tuple[Any, Any, Any]] = []

        def note(block: Any, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            seen.append((block, args[0] if args else None, own(*args, **kwargs)))
            return seen[-1][2]

        with intercepting(self.named.values(), note):
            self.model(*call[0], **call[1])
        return (
            [id(block) for block, _, _ in seen] == [id(block) for block in self.named.values()]
            and all(isinstance(each, Tensor) for _, *both in seen for each in both)
            and all(x.shape == y.shape for _, x, y in seen)
            and all(
                x.node is y.node or x.device != y.device
                for (_, _, y), (_, x, _) in zip(seen, seen[1:], strict=False)
            )
        )

    def apply(self, name: str, call: Call, hidden: Tensor | None) -> Tensor:
        """A block's output for `hidden`. Without that, the first block's input in this call.

        The model is called as usual. What comes before the block is lazy, and is never run.
        """

        def skip(
            block: Any, own: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any
        ) -> Any:
            if hidden is None:
                raise _Reached(x)
            if block is self.named[name]:
                raise _Reached(own(hidden.to(x.device), *args, **kwargs))
            return x

        try:
            with intercepting(self.named.values(), skip):
                self.model(*call[0], **call[1])
        except _Reached as reached:
            return reached.args[0]
        raise ValueError(f"the model does not call {name} for every calibration input")
