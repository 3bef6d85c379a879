"""`Operator`, the base class in which an operator states its rules.

Its *rules* are all that is particular to it: its schema, its checks and result layouts, how a call is
planned, its derivatives, and its behaviour under `vmap` and autocast. registration.py derives every
dispatcher kernel from them. These terms are used below:

    call      The operator's arguments, as a named tuple.
    Operand   A tensor's layout without its data.
    backend   One way to run kernels: `cuda`, `cublaslt`, `triton`, `cute`, `cpu` or `reference`.
    problem   The work that is handed to a backend, such as "reduce these rows". It holds no tensor.
    program   The steps, such as kernel launches and copies, that compute a problem or a whole call.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._backends import ViewLaunchers
from .._core.operand import Operand
from .._core.program import Program
from .._core.torch_private.eager import schema_of
from .planner import Planner

CallT = TypeVar("CallT", bound=NamedTuple)

TensorT = TypeVar("TensorT")
"""The type of a call's tensors: Operand when it is checked or planned, and Tensor when it is transformed."""

PlanProblem = Callable[[Any], Program]
"""A backend's `plan` function. It takes a problem: a description of the work that holds no tensor."""

DEFAULT_RANKING = "cuda", "cute", "triton"

OPERATORS: dict[str, Operator[Any]] = {}
"""Every registered operator, by name."""


class TensorInfo(NamedTuple):
    """Stands in for a tensor that was not saved for a derivative."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class AnyShape(NamedTuple):
    """A reduction kernel that takes any sizes and strides, as `Operator.any_shape` returns it.

    With it, C++ can run a call in a new shape at once, without waiting for Python to plan that shape. It
    needs `keepdim` to work out the result's shape.
    """

    launchers: ViewLaunchers
    keepdim: bool


def kernels_in(package: str, backends: Iterable[str]) -> dict[str, PlanProblem]:
    """Returns the `plan` function of each module `<package>.<backend>`, which is imported on first use."""

    def plan(module: str, problem: Any) -> Program:
        program: Program = importlib.import_module(module).plan(problem)
        return program

    return {name: partial(plan, f"{package}.{name}") for name in backends}


class Operator(Generic[CallT]):
    """The rules of one operator in `torch.ops.redux`.

    A subclass sets `name`, `parameters`, `call_type` and `kernels`, and defines `results` and `plan`. The
    rest is optional. `registration.register` then makes it an operator.
    """

    name: str
    parameters: str  # As in a schema. Any positional parameter may be a `Tensor` or a `Tensor?`.
    # A NamedTuple with a field for each parameter, in which `self` is named `input`. Operators may share one,
    # if the fields that some of them lack have defaults.
    call_type: Callable[..., CallT]
    kernels: Mapping[str, PlanProblem]  # By backend. A backend that is left out lacks this operator.
    result_names: Sequence[str] = ("out",)  # An operator with no results changes its first input instead.
    takes_out = False
    elementwise = False  # Whether `out` may be exactly one of the inputs.

    def results(self, call: CallT) -> Sequence[Operand]:
        """Checks a call on Operands, and returns the layouts of its results. Sizes may be symbolic."""
        raise NotImplementedError

    def plan(self, call: CallT, results: Sequence[Operand], planner: Planner) -> None:
        """Adds a checked call's steps to `planner`: the problems for a backend, and any copies or fills."""
        raise NotImplementedError

    def any_shape(self, call: CallT, backend: str) -> AnyShape | None:
        """Returns a kernel with which C++ can run the same call in other shapes, or None if there is none.

        `backend` was chosen for the plan's first problem. This is asked only if the call has no `out`, and
        its plan has no copy or fill.
        """
        return None

    def ranking(self, problem: Any) -> Sequence[str]:
        """Returns the backends for a problem on a GPU, fastest first. `reference` follows them."""
        return DEFAULT_RANKING

    def why_not(self, backend: str, problem: Any) -> str | None:
        """Returns why a backend that has this operator cannot take this problem, or None if it can."""
        return None

    # Derivatives. In their `call` and `results`, a tensor that was not saved is a TensorInfo.

    differentiable = False
    saved_inputs: Sequence[str] = ()
    saves_results = False

    def saved_for(self, call: CallT, needed: Collection[str]) -> Sequence[str]:
        """Returns those of `saved_inputs` that the gradients of the `needed` inputs are computed from."""
        return self.saved_inputs

    def backward(
        self, call: CallT, results: Sequence[Any], grads: Sequence[Any], needed: Collection[str]
    ) -> Mapping[str, Tensor | None]:
        """Returns the gradients of the `needed` inputs, by name. Some of `grads` may be None, but not all."""
        raise NotImplementedError

    def broadcast_gradient(self, call: CallT, results: Sequence[Operand]) -> tuple[bool, ...] | None:
        """Describes a backward that only broadcasts the result's gradient, so that C++ can do that itself.

        Returns a flag per dim of the input, which is set if that dim is reduced, and then one more flag,
        which says whether to divide by the reduced length. A mean over dim 1 of a matrix gives (False, True,
        True). Returns None for any other backward.
        """
        return None

    def jvp(
        self, call: CallT, results: Sequence[Any], tangents: Mapping[str, Tensor]
    ) -> Sequence[Tensor | None]:
        """Returns a tangent for each result. `tangents` maps each input that has a tangent to it, by name."""
        raise NotImplementedError

    def vmap(self, call: CallT, batched: Collection[str], size: int) -> Any:
        """Makes a batch of `size` calls. The batch is dim 0 of the `batched` inputs, and of the results.

        By default this is a loop over the batch.
        """

        def sample(batch: Tensor, index: int) -> Tensor:
            # An empty batch learns its results' shapes from a sample of zeros, which autograd can follow.
            return batch[index] if size else batch.sum(0, dtype=batch.dtype)

        samples = [
            as_tuple(self(call._replace(**{name: sample(getattr(call, name), index) for name in batched})))
            for index in range(max(size, 1))
        ]
        return as_returned([torch.stack(results)[:size] for results in zip(*samples, strict=True)])

    autocast_devices: Sequence[str] = ()

    def autocast(self, call: CallT) -> CallT:
        """Returns the call to make instead, when autocast is on for one of `autocast_devices`."""
        raise NotImplementedError

    # What follows is read from the schema, and is not for subclasses to change.

    @cached_property
    def title(self) -> str:
        """The operator's name in autograd's graphs and in profiles."""
        return f"Redux{self.name.title().replace('_', '')}"

    @cached_property
    def overloads(self) -> Any:
        return getattr(torch.ops.redux, self.name)

    @cached_property
    def _parameters(self) -> dict[str, Any]:
        parameters = schema_of(self.overloads.default).arguments
        return {
            "input" if parameter.name == "self" else parameter.name: parameter for parameter in parameters
        }

    @cached_property
    def argument_names(self) -> Sequence[str]:
        return list(self._parameters)

    @cached_property
    def input_positions(self) -> dict[str, int]:
        """The position of each tensor among the schema's arguments, by name."""
        numbered = enumerate(self._parameters.items())
        return {name: position for position, (name, parameter) in numbered if "Tensor" in str(parameter.type)}

    @cached_property
    def _defaults(self) -> list[tuple[str, Any]]:
        return [(name, parameter.default_value) for name, parameter in self._parameters.items()]

    def complete_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Returns all arguments in the schema's order. torch leaves out trailing ones that are defaults."""
        return [*args, *[kwargs.get(name, default) for name, default in self._defaults[len(args) :]]]

    def bind(self, *args: Any, **kwargs: Any) -> CallT:
        """Makes a call from arguments as torch passes them. It leaves out any `out`."""
        arguments = self.complete_arguments(args, kwargs)
        return self.call_type(**dict(zip(self.argument_names, arguments, strict=True)))

    def arguments(self, call: CallT) -> list[Any]:
        """Returns a call's arguments in the schema's order."""
        return [getattr(call, name) for name in self.argument_names]

    def tensors(self, call: CallT) -> dict[str, Any]:
        """Returns a call's tensors by name, without the optional ones that are absent."""
        return {name: tensor for name in self.input_positions if (tensor := getattr(call, name)) is not None}

    def map_tensors(self, call: CallT, function: Callable[[Any], Any]) -> CallT:
        return call._replace(**{name: function(tensor) for name, tensor in self.tensors(call).items()})

    def __call__(self, call: CallT, out: Tensor | None = None) -> Any:
        """Makes the call through torch's dispatcher."""
        args, kwargs = [], {}
        for name, parameter in self._parameters.items():
            if parameter.kwarg_only:
                kwargs[name] = getattr(call, name)
            else:
                args.append(getattr(call, name))
        if out is None:
            return self.overloads.default(*args, **kwargs)
        self.overloads.out(*args, **kwargs, out=out)
        return out


def operator_behind(name: str) -> Operator[Any]:
    """Returns the operator whose kernels run when the public function `name` is called.

    That is usually the operator of the same name. But `varlen_attn`, for example, has no kernels of its own,
    and calls the private operator `_varlen_attn`.
    """
    return OPERATORS.get(name) or OPERATORS[f"_{name}"]


def as_tuple(returned: Any) -> tuple[Any, ...]:
    """Returns an operator's results as a tuple, even if there is only one."""
    return tuple(returned) if isinstance(returned, (tuple, list)) else (returned,)


def as_returned(results: Sequence[Any]) -> Any:
    """Returns results as an operator does: one by itself, several as a tuple, and none as None."""
    return results[0] if len(results) == 1 else tuple(results) or None
