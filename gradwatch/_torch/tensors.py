"""Small helpers for tensors and for the containers that hold them."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradwatch._numerics.gap import Gap
from gradwatch._torch import devices, private

FINGERPRINT_SIZE = 1024
Key = TypeVar("Key")


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        items = [map_leaves(function, item) for item in value]
        # Named tuples are filled directly, since some check their arguments.
        kind: Any = type(value)
        return tuple.__new__(kind, items) if hasattr(value, "_fields") else kind(items)
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def tensors_in(value: Any) -> list[Tensor]:
    """Operators take and return tensors directly or in plain containers."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return tensors_in(list(value.values())) if isinstance(value, dict) else []


def distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it holds values that can be copied: no wrapper, shard, ragged, batched or traced tensor."""
    if private.is_wrapper(tensor) or private.is_batched(tensor):
        return False
    return not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)


def is_distributed(tensor: Tensor) -> bool:
    """A DTensor, or the result of a collective that may still be running. Each wraps one ordinary tensor."""
    return type(tensor).__name__ in private.DISTRIBUTED_TENSORS


def is_recordable(tensor: Tensor) -> bool:
    return is_ordinary(tensor) or (is_distributed(tensor) and is_ordinary(private.unwrapped(tensor, waits=False)))


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def size_of(tensor: Tensor) -> int:
    return local_part(tensor).numel() * tensor.element_size()


def address(tensor: Tensor) -> int:
    """Equal for tensors that share memory. Zero for one that has none."""
    has_memory = tensor.layout == torch.strided and is_ordinary(tensor) and not private.is_lazy_zero(tensor)
    return tensor.untyped_storage().data_ptr() if has_memory else 0


def is_shared_outside(tensor: Tensor) -> bool:
    """Its memory is also a NumPy array's, a buffer's or another process's, whose writes torch does not notice."""
    return bool(address(tensor)) and not tensor.untyped_storage().resizable()


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard, or the stored values of a sparse tensor."""
    tensor = private.unwrapped(tensor)
    return tensor if tensor.layout == torch.strided else private.sparse_values(tensor)


def copy_of(tensor: Tensor, device: torch.device | None = None, non_blocking: bool = False) -> Tensor:
    """With the same strides, gaps and overlaps included, since kernels go wrong on just those."""
    tensor = tensor.detach()
    device = device or tensor.device
    if tensor.layout == torch.strided and not tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if extent != tensor.numel() and extent <= 8 * tensor.numel():
            flat = tensor.as_strided((extent,), (1,)).to(device, copy=True, non_blocking=non_blocking)
            return flat.as_strided(tensor.shape, tensor.stride())
    return tensor.to(device, copy=True, non_blocking=non_blocking and tensor.layout == torch.strided)


def laid_out_as(like: Tensor, values: Tensor) -> Tensor:
    """`values` with the dtype and, unless they overlap, the strides of `like`."""
    if like.layout != torch.strided or (0 in like.stride() and like.numel() > 1):
        return values.to(like.dtype)
    return copy_of(like).copy_(values)


def flatten(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """A `gap.Vector`, by default on the device that does float64 for this tensor's."""
    tensor = tensor.detach().to(device or devices.for_float64(tensor.device)).to_dense().resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().reshape(-1)


def dot(one: Tensor, other: Tensor) -> float:
    flat = flatten(one)
    return float(flat @ flatten(other, flat.device))


def gaps_between(observed: Mapping[Key, Tensor], reference: Mapping[Key, Tensor]) -> dict[Key, Gap]:
    """For each key that either side has. The host waits once for all of them."""
    norms = {}
    for key in {**observed, **reference}:
        if key in reference:
            theirs = flatten(reference[key])
            ours = flatten(observed[key], theirs.device) if key in observed else torch.zeros_like(theirs)
        else:
            ours = flatten(observed[key])
            theirs = torch.zeros_like(ours)
        norms[key] = torch.stack([each @ each for each in (ours, theirs, ours - theirs)]).sqrt()
    return {key: Gap(*row.tolist()) for key, row in on_host(norms).items()}


def on_host(tensors: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """With one wait for each device, however many they are."""
    transfers = {key: devices.Transfer(tensor) for key, tensor in tensors.items()}
    arrived = {key: transfer.wait() for key, transfer in reversed(transfers.items())}
    return {key: arrived[key] for key in tensors}


def fingerprint(tensor: Tensor) -> Tensor:
    """A copy of about a thousand values, from the same places in any tensor of this shape."""
    tensor = local_part(tensor.detach())
    if tensor.numel() > FINGERPRINT_SIZE:
        room = FINGERPRINT_SIZE
        steps = [1] * tensor.dim()
        for done, dim in enumerate(sorted(range(tensor.dim()), key=tensor.size)):
            fair_share = round(room ** (1 / (tensor.dim() - done)))
            kept = min(tensor.size(dim), max(fair_share, 1))
            steps[dim] = tensor.size(dim) // kept | 1  # odd, so that it does not fall in with a power of two
            room //= kept
        tensor = tensor[tuple(slice(None, None, step) for step in steps)]
    return tensor.clone()


def digest(tensor: Tensor) -> Tensor:
    """Four numbers that are linear in the tensor: sums over about 64 of its columns, weighted by waves."""
    dense = tensor.detach().to_dense().real
    rows = dense.reshape(len(dense) if dense.dim() else 1, dense.shape[1:].numel())
    rows = rows[:, :: rows.shape[1] // 64 | 1].float()
    row, column = (torch.arange(1, size + 1, device=rows.device, dtype=torch.float32) for size in rows.shape)
    rates = torch.arange(1, 5, device=rows.device, dtype=torch.float32)[:, None].sqrt()
    return ((row * rates).cos()[:, :, None] * rows * (column * rates).sin()[:, None, :]).sum((1, 2))


def relative_distance(one: Tensor, other: Tensor) -> float:
    """||one - other|| / ||other||, over the places where both are finite."""
    if one.shape != other.shape:
        return float("inf")
    first = flatten(one)
    second = flatten(other, first.device)
    finite = first.isfinite() & second.isfinite()
    distance, size = (float(torch.where(finite, each, 0).norm()) for each in (first - second, second))
    if size:
        return distance / size
    return float("inf") if distance else 0.0


def is_finite(tensors: Iterable[Tensor]) -> bool:
    parts = [local_part(tensor) for tensor in tensors if is_inexact(tensor)]
    parts = [torch.view_as_real(part.resolve_conj()) if part.is_complex() else part for part in parts]
    parts = [part.float() if part.element_size() == 1 else part for part in parts]  # float8 has no sum
    return all(bool(part.sum().isfinite() or part.isfinite().all()) for part in parts)  # the sum is a quick sieve


def uniform(like: Tensor, *seed: object) -> Tensor:
    """Values between -1 and 1 that depend only on the shape and `seed`, from a generator of gradwatch's own."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))
    count = like.numel()
    # A large tensor repeats a prime number of draws, which no row length divides.
    values = torch.empty(min(count, 65521), dtype=torch.float32, device="cpu").uniform_(-1, 1, generator=generator)
    values = values.to(like.device, non_blocking=True)
    if count > len(values):
        values = values.repeat(count // len(values) + 1)[:count]
    return values.reshape(like.shape)
