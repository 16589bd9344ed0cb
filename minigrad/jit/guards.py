"""Checks that what a function can read is as it was when the function was captured.

A model has thousands of members and the GPU waits meanwhile, so each guard is compiled into one
Python function without loops, which `Guard.source` shows. It keeps no layer or tensor alive.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterator
from operator import call, is_
from typing import Any

from minigrad.jit.signature import ATOMS, Call, Identity, is_array, value_key
from minigrad.jit.state import ATTRIBUTES, LENGTH, State, is_tensor, is_value, label_of
from minigrad.walk import Member, is_users

_MOST_ELEMENTS = 1 << 15  # compared in arrays and lists outside the arguments; the rest is data


class _Size:
    """The size of what holds state. New numbers in it, unless some code names them, are notes."""

    def __init__(self, holder: Any, names: Container[str]) -> None:
        self.names, self.length = names, len(holder)
        self.count = self._count(holder)

    def _count(self, holder: Any) -> int:
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        return sum(key in self.names or type(value) not in ATOMS for key, value in items)

    def differs(self, holder: Any) -> bool:
        if not (differs := self._count(holder) != self.count):
            self.length = len(holder)
        return differs


class Guard:
    def __init__(self, state: State, unchecked: Container[str]) -> None:
        """What has its label in `unchecked` is free to change."""
        self.leaves_tensors, tensors = bool(state.leftovers), state.tensors.values()
        self._lines, self._labels = ["def check(x0, restore):", "yield from ()"], ["", ""]
        self._constants: dict[str, Any] = {"value_key": value_key, "is_": is_, "call": call}
        self._spent = 0
        self._variables = {id(state.members[0].value): "x0"}
        for member in state.members:
            if member.holder and self._variables[id(member.holder.value)]:
                self._member(member, state, unchecked)
        # Some tensors are reached in ways that no survey follows. They must at least live.
        self._differs(self._constant(freed := list[Any]()), "a tensor")
        self.generations = [(weakref.ref(x, freed.append), x._generation) for x in tensors]
        self.source = "\n    ".join(self._lines)
        exec(compile(self.source, "<guard>", "exec"), self._constants)
        self._check = self._constants.pop("check")

    def changes(self, call: Call) -> Iterator[str]:
        """The label of each thing that has changed, up to the first that is gone."""
        try:
            yield from self._check(call, False)
        except Exception as error:
            assert error.__traceback__ and (inside := error.__traceback__.tb_next)
            yield self._labels[inside.tb_lineno - 1]

    def restore(self, call: Call) -> None:
        """Puts the tensors that the function leaves behind where it puts them."""
        list(self._check(call, True))

    def _constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def _add(self, line: str, label: str) -> None:
        self._lines.append(line)
        self._labels.append(label)

    def _differs(self, condition: str, label: str) -> None:
        self._add(f"if {condition}: yield {label!r}", label)

    def _require(self, condition: str, label: str) -> None:
        """For what later lines rely on."""
        self._add(f"if not ({condition}): raise LookupError", label)

    def _member(self, member: Member, state: State, unchecked: Container[str]) -> None:
        assert member.holder
        value, link, label = member.value, member.keys[-1], label_of(member)
        holder, kind = self._variables[id(member.holder.value)], type(member.value)
        key = repr(link.key) if type(link.key) in (int, str) else self._constant(link.key)
        code = link.code.format(holder, key)
        if code == f"{holder}[{key}]" and hasattr(member.holder.value, "__missing__"):
            self._require(f"{key} in {holder}", label)
        if member.keys in state.leftovers:
            self._require(f"type({code}) is {self._constant(kind)}", label)
            place, code = code, self._constant(value)
            self._add(f"if restore and {place} is not {code}: {place} = {code}", label)
        notes = link is ATTRIBUTES or link is LENGTH and member.holder.keys in state.holders
        if notes and label not in unchecked:
            items = member.holder.value if link is LENGTH else vars(member.holder.value)
            size = self._constant(_Size(items, state.names))
            recount = code.replace("len", f"{size}.differs", 1)
            return self._differs(f"{code} != {size}.length and {recount}", label)
        if is_value(value):
            differs = f"value_key({code}) != {self._constant(value_key(value))}"
            quick = f"{code} is not {self._constant(value)} and " if kind in (*ATOMS, tuple) else ""
            if not quick and hasattr(value, "__len__") and label not in state.by_value:
                if (
                    spent := self._spent + (value.size if is_array(value) else len(value))
                ) > _MOST_ELEMENTS:
                    return None
                self._spent = spent
            return None if label in unchecked else self._differs(quick + differs, label)
        if self._variables.get(id(value)):
            return self._differs(f"{code} is not {self._variables[id(value)]}", label)
        if issubclass(kind, type) and not is_users(value):  # it has no members, and outlives us
            return self._differs(f"{code} is not {self._constant(value)}", label)
        if is_tensor(value) and id(value) not in state.tensors:
            return self._differs(f"type({code}) is not {self._constant(kind)}", label)
        if is_tensor(value):
            return self._differs(f"{code} is not {self._constant(weakref.ref(value))}()", label)
        tensors = kind is list and value and {*map(id, value)} <= state.tensors.keys()
        if tensors and not state.leftovers:
            self._variables[id(value)] = ""  # a model's parameters, checked without bytecode
            same = f"all(map(is_, {code}, map(call, {self._constant([*map(weakref.ref, value)])})))"
            return self._differs(f"len({code}) != {len(value)} or not {same}", label)

        self._variables[id(value)] = x = f"x{len(self._variables)}"
        self._add(f"{x} = {code}", label)
        # What compares by value counts for its members alone, and so may be made anew.
        alike = kind.__eq__ is not object.__eq__ and not is_array(value)
        if alike or label in unchecked:
            self._require(f"type({x}) is {self._constant(kind)}", label)
        else:
            self._require(f"{x} is {self._constant(Identity(value).get)}() is not None", label)
