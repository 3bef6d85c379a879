"""What a kind of operator tells the runtime. All else follows from it."""

from __future__ import annotations

import importlib
from collections import namedtuple
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._backends import Kernel, ViewLaunchers
from .._core.operand import Operand
from .._core.torch_private.eager import schema_of

Call = Any
"""A call's arguments, as a named tuple in the schema's order. `self` is named `input`."""


class Described(NamedTuple):
    """Stands in for a tensor that a derivative does not save."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Problem(Protocol):
    """What a kind hands to its kernels. It holds no tensor."""

    @property
    def device(self) -> torch.device: ...


class WholeCall(NamedTuple):
    """The problem of a kind that needs no other."""

    device: torch.device
    call: Call
    results: Sequence[Operand]


Planner = Callable[[Any], Kernel]
"""From a problem to a kernel."""


class Chooser(Protocol):
    """The selector, as the planner of one call."""

    def __call__(self, problem: Any, /) -> Kernel: ...

    def backend_for(self, problem: Any) -> str | None:
        """The one that would take it."""


class AnyShape(NamedTuple):
    """How the shortcut may launch a reduction with other sizes and strides, before it is planned for them."""

    launchers: ViewLaunchers
    keepdim: bool


def kernels_in(package: str, backends: Iterable[str]) -> dict[str, Planner]:
    """The `plan` of each `package.<backend>`, which is imported on first use."""
    imported = cache(importlib.import_module)
    return {
        name: lambda problem, module=f"{package}.{name}": imported(module).plan(problem)  # type: ignore[misc]
        for name in backends
    }


class Operator:
    """The rules of one operator. Only `name`, `parameters`, `kernels` and `results` are required."""

    name: str
    parameters: str  # As in a schema. Any positional one may be a `Tensor` or a `Tensor?`.
    kernels: Mapping[str, Planner]  # By backend. One that is left out lacks this operator.
    result_count = 1  # An operator with none changes its first input instead.
    takes_out = False
    elementwise = False  # Whether `out` may be exactly an input.

    def results(self, call: Call) -> Sequence[Operand]:
        """Checks a call whose tensors are Operands, and lays out its results. Sizes may be symbolic."""
        raise NotImplementedError

    def plan(self, call: Call, results: Sequence[Operand], choose: Chooser) -> Kernel:
        """Makes a problem of a checked call, has `choose` find its kernel, and adds any copies."""
        return choose(WholeCall(results[0].device, call, results))

    def any_shape(self, call: Call, backend: str, problem: Any) -> AnyShape | None:
        """For a call that has been planned as this one problem, with no copy."""
        return None

    def ranking(self, problem: Any) -> Sequence[str]:
        """The backends for a GPU, fastest first. `reference` follows them."""
        return "cuda", "cute", "triton"

    def why_not(self, backend: str, problem: Any) -> str | None:
        """Why a backend that has this operator cannot take this problem."""
        return None

    # In derivatives, a tensor that is not saved is a Described.
    differentiable = False
    saved_inputs: tuple[str, ...] = ()
    saves_results = False

    def saved_for(self, call: Call, needed: Sequence[bool]) -> Sequence[str]:
        """Those of `saved_inputs` that any of the wanted gradients takes, in the schema's order."""
        return self.saved_inputs

    def backward(
        self, call: Call, results: Sequence[Any], grads: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """A gradient for each input. Some of `grads` may be None, but not all."""
        raise NotImplementedError

    def spreads(self, call: Call, results: Sequence[Operand]) -> tuple[bool, ...] | None:
        """If `backward` only spreads the gradient, the shortcut does so itself.

        Whether each dim of the input is reduced, and then whether to divide by their length.
        """
        return None

    def jvp(self, call: Call, results: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor | None]:
        """A tangent for each result. Some of `tangents` may be None, but not all."""
        raise NotImplementedError

    def vmap(self, call: Call, batched: Sequence[bool], size: int) -> Any:
        """The batch is dim 0 of the inputs that have one, and of the results. By default this is a loop."""

        def sample(index: int) -> Call:
            inputs = zip(self.inputs(call), batched, strict=True)
            return self.with_inputs(call, [pick(each, index) if has else each for each, has in inputs])

        def pick(batch: Tensor, index: int) -> Tensor:
            # An empty batch learns its results' shapes from a sample of zeros, which autograd can follow.
            return batch[index] if size else batch.sum(0, dtype=batch.dtype)

        samples = [as_tuple(self(sample(index))) for index in range(max(size, 1))]
        return as_returned([torch.stack(each)[:size] for each in zip(*samples, strict=True)])

    autocast_devices: tuple[str, ...] = ()

    def autocast(self, call: Call) -> Call:
        """The call to make instead, where autocast is on for one of those devices."""
        raise NotImplementedError

    # What follows is read from the schema.

    @cached_property
    def title(self) -> str:
        """What autograd's graphs and profiles call it."""
        return f"Redux{self.name.title().replace('_', '')}"

    @cached_property
    def overloads(self) -> Any:
        return getattr(torch.ops.redux, self.name)

    @cached_property
    def _arguments(self) -> Sequence[Any]:
        return list(schema_of(self.overloads.default).arguments)

    @cached_property
    def bind(self) -> Any:
        """From the arguments as torch passes them to a Call."""
        names = ["input" if each.name == "self" else each.name for each in self._arguments]
        defaults = [each.default_value for each in self._arguments if each.has_default_value()]
        return namedtuple("Call", names, defaults=defaults)

    @cached_property
    def input_places(self) -> tuple[int, ...]:
        return tuple(at for at, each in enumerate(self._arguments) if "Tensor" in str(each.type))

    @cached_property
    def list_places(self) -> tuple[int, ...]:
        return tuple(at for at, each in enumerate(self._arguments) if "List" in str(each.type))

    @cached_property
    def defaults(self) -> tuple[Any, ...]:
        """For each argument. torch leaves the last ones out where they have these values."""
        return tuple(each.default_value for each in self._arguments)

    @cached_property
    def _keywords(self) -> Sequence[str]:
        return [each.name for each in self._arguments if each.kwarg_only]

    def inputs(self, call: Call) -> list[Any]:
        return [call[at] for at in self.input_places]

    def with_inputs(self, call: Call, inputs: Iterable[Any]) -> Call:
        arguments = list(call)
        for index, input in enumerate(inputs):
            arguments[self.input_places[index]] = input
        return self.bind._make(arguments)

    def map_inputs(self, call: Call, function: Callable[[Any], Any]) -> Call:
        return self.with_inputs(
            call, [None if each is None else function(each) for each in self.inputs(call)]
        )

    def __call__(self, call: Call, out: Tensor | None = None) -> Any:
        """Makes the call, through torch's dispatcher."""
        count = len(call) - len(self._keywords)
        args, keywords = call[:count], dict(zip(self._keywords, call[count:], strict=True))
        if out is None:
            return self.overloads.default(*args, **keywords)
        self.overloads.out(*args, **keywords, out=out)
        return out


def as_tuple(returned: Any) -> tuple[Any, ...]:
    return tuple(returned) if isinstance(returned, (tuple, list)) else (returned,)


def as_returned(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None
