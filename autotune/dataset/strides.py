"""The layout of a copy of a slice. Sums round, and random draws fall, by the order and the gaps of its dimensions."""

from collections.abc import Sequence

_MOST_SPANNED_A_HELD_BYTE = 2


def strides_for_copy(shape: Sequence[int], strides: Sequence[int], item: int) -> tuple[int, ...]:
    """Return the same strides, or for a thin slice, those whose gaps are one `item` wide."""
    held = item
    for size, stride in zip(shape, strides, strict=True):
        if stride:
            held *= size
    if len(span_of(shape, strides, item)) <= _MOST_SPANNED_A_HELD_BYTE * held:
        return tuple(strides)
    narrowed, dense_before, dense = [0] * len(shape), item, item
    for at in sorted(range(len(shape)), key=lambda at: (abs(strides[at]), shape[at] > 1)):
        if not (stride := abs(strides[at])):
            continue
        if shape[at] > 1 and stride != dense_before:
            dense += item
        narrowed[at] = dense * (strides[at] // stride)
        if shape[at] > 1:
            dense_before, dense = stride * shape[at], dense * shape[at]
    return tuple(narrowed)


def span_of(shape: Sequence[int], strides: Sequence[int], item: int) -> range:
    """Return the offsets that it covers, counted from its first element."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return range(sum(min(0, reach) for reach in reaches), sum(max(0, reach) for reach in reaches) + item)
