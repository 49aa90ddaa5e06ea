"""Measure how large the rows of Arrow data will be once their shared values are expanded, without expanding any."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

VALUE_BYTES = 4  # the least that a value is charged, even a null
MAX_UNSTORED_VALUES = 1 << 22


def row_sizes(array: pa.Array) -> np.ndarray:
    """Return the bytes of each element. A dictionary's or a view's text counts for every element that uses it."""
    kind = array.type
    # Nulls and runs take no room, however many there are.
    if len(array) > MAX_UNSTORED_VALUES + 8 * array.get_total_buffer_size():
        raise ValueError(f"a column repeats one value {len(array):,} times")
    if not len(array):
        return np.zeros(0)
    if isinstance(kind, pa.BaseExtensionType):
        return row_sizes(array.storage)
    if pa.types.is_dictionary(kind):
        entries = np.append(row_sizes(array.dictionary), VALUE_BYTES)  # the last stands for null
        return entries[_to_int64(array.indices, null=-1)]
    if pa.types.is_struct(kind):
        fields = (row_sizes(array.field(number)) for number in range(kind.num_fields))
        return sum(fields, np.full(len(array), float(VALUE_BYTES)))
    if pa.types.is_run_end_encoded(kind):
        runs = np.searchsorted(_to_int64(array.run_ends), array.offset + np.arange(len(array)), side="right")
        return row_sizes(array.values)[runs]
    if pa.types.is_union(kind):  # which member an element has is not looked up
        largest = max(row_sizes(array.field(number)).max(initial=0) for number in range(kind.num_fields))
        return np.full(len(array), VALUE_BYTES + largest)
    if pa.types.is_nested(kind):
        return VALUE_BYTES + _list_sizes(array)
    if kind in (pa.string_view(), pa.binary_view()):  # a view is four 32-bit numbers, and the first is its length
        views = np.frombuffer(array.buffers()[1], np.int32)[::4][array.offset : array.offset + len(array)]
        return VALUE_BYTES + views.clip(min=0).astype(float)
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return VALUE_BYTES + _to_int64(pc.binary_length(array)).astype(float)
    return np.full(len(array), float(_fixed_size(kind)))


def _list_sizes(array: pa.Array) -> np.ndarray:
    """Return the bytes of the items in each list, of any of Arrow's kinds of list, or in each map."""
    kind = array.type
    if pa.types.is_fixed_size_list(kind):
        starts = (array.offset + np.arange(len(array))) * kind.list_size
        ends = starts + kind.list_size
    elif pa.types.is_list_view(kind) or pa.types.is_large_list_view(kind):
        starts = _to_int64(array.offsets)
        ends = starts + _to_int64(array.sizes)
    else:
        offsets = _to_int64(array.offsets)
        starts, ends = offsets[:-1], offsets[1:]
    items = array.values
    if pa.types.is_primitive(items.type):  # such as token ids, which may be too many for an array of sizes
        return (ends - starts) * float(_fixed_size(items.type))
    before = np.concatenate([[0], np.cumsum(row_sizes(items))])
    return before[ends] - before[starts]


def _fixed_size(kind: pa.DataType) -> int:
    return VALUE_BYTES if pa.types.is_null(kind) else max(VALUE_BYTES, kind.bit_width // 8)


def _to_int64(array: pa.Array, null: int = 0) -> np.ndarray:
    return array.cast(pa.int64()).fill_null(null).to_numpy()
