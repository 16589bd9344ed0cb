"""Keys and values on the device, in pages that any sequence may hold."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from minigrad import Tensor, dtypes

from .batch import Batch

# From queries, keys and values [batch, heads, length, size] and a mask to [batch, length, width].
Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def look_up(table: Tensor, *index: Tensor) -> Tensor:
    """`table[index]`, but a negative index does not wrap, so kernels know the range of each."""
    return Tensor._computed(table.node.gather([each.node for each in index]))


def store(table: Tensor, values: Tensor, *index: Tensor) -> None:
    """`table[index] = values` for indices that all differ. Those out of range are dropped."""
    table._write(table.node.scatter([each.node for each in index], values.node))


def counting(count: int, like: Tensor, trailing: int = 0) -> Tensor:
    """0, 1, 2 and so on, followed by so many axes of one element."""
    numbers = Tensor.arange(count, dtype=dtypes.int32, device=like.device)
    return numbers.reshape(count, *[1] * trailing)


class KVCache:
    """One layer's keys and values, each [pages, key-value heads, page size, head size]."""

    def __init__(self, keys: Tensor, values: Tensor, group: int) -> None:
        self.keys, self.values, self.group = keys, values, group  # which window the layer has

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.keys, self.values))

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, batch: Batch, attend: Attend
    ) -> Tensor:
        """Stores the new tokens' keys and values, and attends to each sequence's own."""
        slots = batch.by_token(batch["slot"][self.group])
        index = self._index(slots[:, None, :, None])
        store(self.keys, key, *index)
        store(self.values, value, *index)
        if not batch.form.tokens:
            return self._decode(query, batch, attend)
        mixed = self._read_prompts(query, batch, attend)
        if not batch.form.rows:
            return mixed
        rows = query[0].transpose(0, 1)[counting(batch.form.rows, query)].unsqueeze(2)
        decoded = self._decode(rows, batch, attend)[:, 0][counting(batch.length, query)]
        decodes = batch.by_token(batch["high"][self.group]).unsqueeze(2) < 0
        return decodes.where(decoded, mixed)

    def _index(self, slots: Tensor) -> list[Tensor]:
        """For each axis of the cache, given slots [batch, 1, length, 1]."""
        pages, heads, page, size = self.keys.shape
        slots = slots.clip(-1, pages * page - 1) + page  # never negative, so dividing is cheap
        number = slots.idiv(page)
        return [number - 1, counting(heads, slots, 2), slots - number * page, counting(size, slots)]

    def _decode(self, query: Tensor, batch: Batch, attend: Attend) -> Tensor:
        """Each row reads its pages where they lie."""
        (pages, heads, page, size), geometry = self.keys.shape, batch.geometry
        rows, queries, capacity = batch.form.rows, batch.form.queries, geometry.capacity
        table = batch["table"][self.group].clip(0, pages - 1).reshape(rows, 1, -1, 1, 1)
        index = table, counting(heads, query, 3), counting(page, query, 1), counting(size, query)
        keys, values = (look_up(each, *index).reshape(rows, heads, -1, size) for each in self)
        own, end = (
            batch[name].clip(-1, capacity).reshape(-1, 1, 1, 1) for name in ("start", "end")
        )
        places = counting(capacity, query)
        allowed = places <= end
        if queries > 1:
            own = own + counting(queries, query, 1)
            allowed = allowed & (places <= own)
        if window := geometry.windows[self.group]:
            allowed = allowed & (places > own - window)
        return attend(query, keys, values, allowed)

    def _read_prompts(self, query: Tensor, batch: Batch, attend: Attend) -> Tensor:
        """The chunks are packed in one row, and so are the keys that they see."""
        keys, values = self
        if keys.shape[0] > 1:  # a lone page has them in order as it is
            slots = batch["keys"][self.group, : batch.keys].maximum(0).reshape(1, 1, -1, 1)
            keys, values = (look_up(each, *self._index(slots)) for each in self)
        low, high = (batch[name][self.group, : batch.length, None] for name in ("low", "high"))
        places = counting(keys.shape[2], query)
        return attend(query, keys, values, (low <= places) & (places <= high))
