"""Encodes a long text in windows. In one piece, the library needs 200 bytes for each character."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

WINDOW, OVERLAP = 1 << 16, 1 << 11  # characters


def _middle(encoding: Any, start: int, seam: int) -> tuple[int, list[tuple[int, int, int]]]:
    """Of a window that begins at `start`, the tokens in the middle half of the overlap at `seam`,
    with their places in the text, and how many come before them."""
    low, high = seam + OVERLAP // 4 - start, seam + 3 * OVERLAP // 4 - start
    ids, offsets = encoding.ids, encoding.offsets
    inside = [place for place, (first, _) in enumerate(offsets) if low <= first < high]
    tokens = [(ids[place], *(start + each for each in offsets[place])) for place in inside]
    return inside[0] if inside else 0, tokens


def encode_in_windows(
    encode: Callable[[str, bool], Any], text: str, add_special_tokens: bool, vocab_size: int
) -> list[int]:
    """`encode(text, add_special_tokens).ids`.

    A cut disturbs only the tokens near it. So windows overlap, and are joined where both have the
    same tokens for a long stretch. Where they do not, the earlier window is made longer.
    """
    if len(text) <= WINDOW + OVERLAP:
        return encode(text, add_special_tokens).ids
    numbers = list(range(vocab_size))  # so that equal ids are one object
    ids: list[int] = []
    start, skipped, seam = 0, 0, WINDOW
    current = encode(text[: seam + OVERLAP], False)
    while seam + OVERLAP < len(text):
        following = encode(text[seam : seam + WINDOW + OVERLAP], False)
        (end, ours), (resume, theirs) = (
            _middle(current, start, seam),
            _middle(following, seam, seam),
        )
        if ours and ours == theirs:
            ids += map(numbers.__getitem__, current.ids[skipped:end])
            current, start, skipped, seam = following, seam, resume, seam + WINDOW
        else:
            seam += seam - start + 1
            current = encode(text[start : seam + OVERLAP], False)
    ids += current.ids[skipped:]
    if add_special_tokens:
        framed = encode(text[start:], True)
        own = [place for place, which in enumerate(framed.sequence_ids) if which is not None] or [0]
        ids[:0] = framed.ids[: own[0]]
        ids += framed.ids[own[0] + len(current) :]
    return ids
