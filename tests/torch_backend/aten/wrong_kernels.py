"""Makes one of torch's CPU kernels wrong in one dtype, as real kernel bugs are."""

from contextlib import contextmanager

import torch


def scaled(values):
    return values * 1.09


def last_rows_unwritten(values):
    rows = values.reshape(-1, values.shape[-1]).clone()
    rows[-max(len(rows) // 16, 1) :] = 0
    return rows.reshape(values.shape)


def one_column_negated(values):
    values = values.clone()
    values[..., 5] *= -1
    return values


@contextmanager
def wrong(name, corrupt, dtype, output=0):
    """Yields a list that gains an entry for each corrupted call."""
    packet, _, overload = name.partition(".")
    kernel = getattr(getattr(torch.ops.aten, packet), overload or "default")
    right, calls = torch.library.get_kernel(kernel, "CPU"), []

    def corrupted(keys, *args, **kwargs):
        result = right.call_boxed(keys, *args, **kwargs)
        target = result[output] if isinstance(result, tuple | list) else result
        if target is not None and target.dtype == dtype:
            target.copy_(corrupt(target))
            calls.append(name)
        return result

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(kernel, corrupted, "CPU", with_keyset=True)
        yield calls
