"""Random programs in which some axes have a run-time length.

A program is written for a capacity that no other size is near. Each number that derives from it is
then spelled in terms of the length `n`.
"""

import contextlib
import re
from dataclasses import dataclass

from .programs import LARGE, Program, Writer
from .reference import Rejected

_NUMBER = r"(?<![\w.])\d+(?![\w.])"
_DATA = r"data\(\d+, (?P<shape>\([\d, ]*\)), '\w+'(?:, (?P<limit>\d+))?\)"


@dataclass
class LengthProgram(Program):
    capacity: int = 0

    def _size(self, number):
        times, rest = divmod(int(number) + 4, self.capacity)
        if times and (rest == 4 or times <= 3 and rest <= 12):
            return f"({times} * n + {rest - 4})"
        return number

    def _spelled(self, text):
        return re.sub(_NUMBER, lambda match: self._size(match[0]), text)

    def _line(self, line):
        """Data that the function makes is made whole, with NaN past the length, and then cut."""

        def replace(match):
            if not match["shape"]:
                return self._size(match[0])
            shape, limit = self._spelled(match["shape"]), self._spelled(match["limit"] or "")
            cut = match[0] if shape == match["shape"] else f"cut({match[0]}, {shape})"
            return f"({cut} % {limit})" if "n" in limit else cut

        return re.sub(f"{_DATA}|{_NUMBER}", replace, line)

    def texts(self, mode):
        """Not every line makes sense at every length, so later texts try fewer."""
        most = self.capacity
        for lengths in (
            (5, most - 3, 0, most, 1),
            (5, most - 3, 1, most),
            (most - 1, most - 3, most),
        ):
            yield self.text(lengths)

    def text(self, lengths):
        names = ", ".join([*self.arguments, "p", "n"])
        given = ", ".join(
            [*self.arguments, "position(turn * 2 % 3)", f"length(n, {self.capacity})"]
        )
        arguments = {
            name: re.sub(r"\([\d, ]*\)", lambda match: self._spelled(match[0]), source)
            for name, source in self.arguments.items()
        }
        return "\n".join(
            [
                *self.setup,
                "@jit",
                f"def step({names}):",
                *(f"    {self._line(line)}" for line in self.body),
                f"    return [{', '.join(self.results)}]",
                f"for turn, n in enumerate({lengths}):",
                *(f"    {name} = {source}" for name, source in arguments.items()),
                f"    r = step({given})",
                *(f"    {line}" for line in self.between if line.startswith("r = ")),
                f"    keep({', '.join(['*r', *self.arguments])})",
                f"keep({', '.join(line.split(' ')[0] for line in self.setup)})",
            ]
        )


class LengthWriter(Writer):
    def __init__(self, seed, large):
        self.capacity = 0
        super().__init__(seed, large)
        self.capacity = 167 if self.large else 43
        self.program = LengthProgram(capacity=self.capacity)
        short = [shape for shape in LARGE if len(shape) > 1 and max(shape) <= 320]
        self.shape = self.lengthened(self.choice(short) if self.large else self.shape or (1,))

    def lengthened(self, shape):
        axis = self.random.randrange(len(shape))
        return (*shape[:axis], self.capacity, *shape[axis + 1 :])

    def small_shape(self):
        shape = super().small_shape()
        return self.lengthened(shape) if shape and self.capacity and self.chance(0.5) else shape

    def begin(self):
        """State keeps its capacity, and the function works on the part in use."""
        for place, name in enumerate(self.names):
            if name[0] == "s" and self.capacity in (shape := self.scope[name].shape):
                line = f"u{place} = {name}[{', '.join(f':{size}' for size in shape)}]"
                exec(line, self.scope)
                self.program.body.append(line)
                self.names[place] = f"u{place}"


def generate_with_lengths(seed, large=False):
    while True:
        with contextlib.suppress(Rejected):
            return LengthWriter(seed, large).written()
        seed += 1 << 40
