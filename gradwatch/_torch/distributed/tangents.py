"""Carries a tangent beside one call's live forward pass, kernel by kernel, and through its collectives.

No user code runs again. Each kernel's tangent comes from torch's forward mode, on copies of what the kernel writes.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradwatch._core.errors import NotCheckable, foreign, is_out_of_memory
from gradwatch._torch import private
from gradwatch._torch.capture.draws import draws
from gradwatch._torch.distributed import repeats
from gradwatch._torch.distributed.repeats import Repeats
from gradwatch._torch.tensors import distinct, map_tensors, tensors_in

Assignments = tuple[list[Tensor], list[Tensor | None]]
"""The arguments that a kernel writes, and the tangents of those and then of its results."""
UNSEEN_WORK = "it calls a kernel through pointers, or compiled code, whose tangent is not known."
NO_MEMORY = "its tangents do not fit in the free memory."
_JUMPS = ("round", "floor", "ceil", "trunc", "sign")


class Tangents(private.TorchDispatchMode):
    """An input's tangent goes by the tensor and its views, so that a detached twin of it has none.

    What the call makes has a tangent for its whole storage, since it may be written through any view.
    """

    supports_higher_order_operators = True

    def __init__(self, guard: Callable[..., Any], collectives: Repeats, call: object) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._guard = guard
        self._repeats = collectives
        self._call = call
        self._by_tensor: dict[int, tuple[Tensor, Tensor]] = {}
        self._by_storage: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()
        self._unwritten: weakref.WeakSet[Any] = weakref.WeakSet()
        self._awaited: weakref.WeakSet[Any] = weakref.WeakSet()
        """What collectives have been given. gloo copies some results there only as they are waited for."""
        self.jumps = False
        """It rounds, so its backward is not meant to be the derivative."""
        self.refusal: str | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def seed(self, tensor: Tensor, tangent: Tensor) -> None:
        self._by_tensor[id(tensor)] = tensor, tangent

    def of(self, tensor: Tensor) -> Tensor | None:
        if id(tensor) in self._by_tensor:
            return self._by_tensor[id(tensor)][1]
        if tensor.layout != torch.strided or (flat := self._by_storage.get(tensor.untyped_storage())) is None:
            return None
        if flat.dtype != tensor.dtype:
            raise NotCheckable("it reads memory as another dtype.")
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def give_up(self, reason: str) -> None:
        """It still takes part in the collectives, for which other ranks wait."""
        self.refusal = self.refusal or reason
        self.release()

    def release(self) -> None:
        self._by_tensor.clear()
        self._by_storage.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__name__ in private.DISTRIBUTED_TENSORS for kind in types):
            return NotImplemented  # it comes back as local kernels and collectives
        with private.without_function_modes():
            if private.is_faking():  # DTensor works out shapes
                return func(*args, **kwargs)
            if types or not private.is_library_operator(func):
                self.give_up("it computes with a tensor subclass or a higher-order operator.")
                return func(*args, **kwargs)
            arguments = private.named_arguments(func, args, kwargs)
            if repeats.is_collective(func):
                result = func(*args, **kwargs)
                assignments = self._guard(self.attempt, self._repeat, func, arguments)
            else:
                assignments = None if self.refusal else self._guard(self.attempt, self._derive, func, arguments)
                result = func(*args, **kwargs)
            if not self.refusal:
                self._guard(self.attempt, self._assign, func, assignments, result)
            return result

    def attempt(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Any kernel and tensor may turn up here. One that refuses costs this tangent, and not the recording."""
        try:
            with foreign("carrying its tangent"):
                return work(*arguments)
        except NotCheckable as error:
            self.give_up(str(error))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.give_up(NO_MEMORY)
        return None

    def _repeat(self, kernel: Any, arguments: Mapping[str, Any]) -> Assignments | None:
        """Runs a collective on the tangents too. A wait, and a collective of integers, have none."""
        tensors = tensors_in(dict(arguments))
        if not repeats.group_argument(arguments) or not any(map(Tensor.is_floating_point, tensors)):
            return None
        is_in_place = kernel.namespace == "c10d"  # these do not say which arguments they write
        if not repeats.is_linear(arguments):
            written = tensors if is_in_place else _written(kernel, arguments)
            return written, [None] * len(written)
        tangents: list[Any] = self._repeats.run(kernel, arguments, self._or_zeros, self._call)
        if not is_in_place:
            return [], tangents
        self._awaited.update(each.untyped_storage() for each in tensors)
        return tensors, tangents

    def _or_zeros(self, tensor: Tensor) -> Tensor:
        tangent = self.attempt(self.of, tensor)
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu") if tangent is None else tangent

    def _derive(self, kernel: Any, arguments: Mapping[str, Any]) -> Assignments | None:
        name = kernel.overloadpacket.__name__.removesuffix("_")
        tensors = tensors_in(dict(arguments))
        if kernel.is_view:
            return self._view(kernel, arguments, tensors[0])
        if name.endswith("_like") or name.startswith("new_") or name == "record_stream":
            return None
        if name == "copy" and tensors[0].untyped_storage() in self._awaited and self.of(tensors[1]) is None:
            return None
        written = _written(kernel, arguments)
        read = [each for each in tensors if each.layout == torch.strided and not any(each is w for w in written)]
        if any(each.untyped_storage() in self._unwritten for each in read):
            raise NotCheckable(UNSEEN_WORK)
        self._unwritten -= {each.untyped_storage() for each in written}
        if all(self.of(each) is None for each in tensors):
            return written, [None] * len(written)
        if kernel.namespace != "aten" or name == "_local_scalar_dense" or draws(kernel, (), dict(arguments)):
            raise NotCheckable(f"{name} has no tangent.")
        with foreign(f"the tangent of {name}"):
            tangents = self._forward_mode(kernel, dict(arguments), written)
        self.jumps |= name in _JUMPS or (name == "_to_copy" and arguments.get("dtype", torch.float32).itemsize == 1)
        return written, tangents

    def _view(self, kernel: Any, arguments: Mapping[str, Any], base: Tensor) -> Assignments | None:
        if id(base) not in self._by_tensor:
            return None
        if "as_strided" in kernel.name() or "dtype" in arguments:
            raise NotCheckable("it reads an input's memory in another layout.")
        views = kernel(self.of(base), **{name: each for name, each in arguments.items() if each is not base})
        return [], list(tensors_in(views))

    def _forward_mode(self, kernel: Any, arguments: dict[str, Any], written: list[Tensor]) -> list[Tensor | None]:
        has_out = arguments.pop("out", None) is not None
        with private.forward_mode():
            duals = {}
            for tensor in distinct(tensors_in(arguments)):
                tangent = self.of(tensor)
                # BatchNorm writes its running statistics without saying so.
                is_written = tensor.dim() == 1 or any(tensor is each for each in written)
                dual = tensor.detach().clone() if is_written or 0 in tensor.stride() else tensor.detach()
                if tangent is not None:
                    dual = forward_ad.make_dual(dual, tangent.clone() if is_written else tangent)
                duals[id(tensor)] = dual
            given = map_tensors(lambda each: duals[id(each)], arguments)
            results = tensors_in((kernel.overloadpacket if has_out else kernel)(**given))
            outputs = results if has_out else [*(duals[id(each)] for each in written), *results]
            return [forward_ad.unpack_dual(each).tangent if each.is_floating_point() else None for each in outputs]

    def _assign(self, kernel: Any, assignments: Assignments | None, result: Any) -> None:
        results = [private.unwrapped(each, waits=False) for each in tensors_in(result)]
        if "empty" in kernel.name():
            self._unwritten.update(each.untyped_storage() for each in results if each.numel())
        written, tangents = assignments or ([], [])
        for tensor, tangent in zip([*written, *results], tangents, strict=False):
            if kernel.is_view and tangent is not None:
                self.seed(tensor, tangent)
            elif tensor.layout == torch.strided:
                self._unwritten.discard(tensor.untyped_storage())
                self._store(tensor, tangent if tensor.is_floating_point() else None)

    def _store(self, tensor: Tensor, tangent: Tensor | None) -> None:
        place = self.of(tensor)
        if place is None and tangent is not None:
            storage = tensor.untyped_storage()
            self._by_storage[storage] = tensor.new_zeros(storage.nbytes() // tensor.element_size())
            place = self.of(tensor)
        if place is not None:
            place.copy_(torch.zeros(()) if tangent is None else tangent)


def _written(kernel: Any, arguments: Mapping[str, Any]) -> list[Tensor]:
    return tensors_in([arguments.get(name) for _, name in private.written_arguments(kernel)])
