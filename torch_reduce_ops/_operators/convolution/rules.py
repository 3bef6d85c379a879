"""Defines `convolution`, and the private operator that computes its weight's gradient.

Each is a subclass of `Operator` (`_runtime/rules.py`). The input's gradient needs no operator of its own,
since it is the transposed convolution with the same weight. Both operators are linear in each of two tensors,
so all their derivatives are made of the two again.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from torch_reduce_ops._core.dtypes import autocast_to_narrow
from torch_reduce_ops._core.operand import Operand, check_same_device, same_shape
from torch_reduce_ops._core.torch_private.compiler import known
from torch_reduce_ops._runtime.planner import Planner
from torch_reduce_ops._runtime.registration import register
from torch_reduce_ops._runtime.rules import OPERATORS, CallT, Operator, PlanProblem, TensorT, kernels_in

from ..broadcasting import broadcast
from ..products import rules as products
from ..products.problem import Arithmetic, Product
from ..products.tf32 import tf32_name
from .plan import plan_convolution, plan_weight_gradient
from .problem import WeightGradient
from .shapes import ConvolutionCall, laid_out, result_of, suggests_channels_last, with_an_option_for_each_dim

_OWN_KERNELS = kernels_in(__package__, ("triton", "cpu", "reference"))
_WEIGHT_GRADIENT = "_convolution_weight_gradient"


class WeightGradientCall(NamedTuple, Generic[TensorT]):
    """The input and the options of a convolution that is not transposed, and the gradient of its result."""

    input: TensorT
    grad: TensorT
    taps: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    channels_last: bool  # The memory format of the weight's gradient.

    def convolution(self, weight: TensorT) -> ConvolutionCall[TensorT]:
        options = self.stride, self.padding, self.dilation, False, [0] * len(self.taps), self.groups
        return ConvolutionCall(self.input, weight, None, *options)


def allows_tf32(input: Tensor) -> bool:
    """Whether torch's flag for convolutions allows TF32 for this tensor. It does by default."""
    is_allowed: bool = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return is_allowed and input.dtype == torch.float32 and input.device.type == "cuda"


def operator_named(name: str, tf32: bool) -> Operator[Any]:
    return OPERATORS[tf32_name(name) if tf32 else name]


def _input_gradient(call: ConvolutionCall[Any], grad: Tensor, tf32: bool) -> Tensor:
    sizes, extras = call.input.shape[2:], []
    options = call.weight.shape[2:], call.stride, call.padding, call.dilation
    for size, taps, stride, padding, dilation in zip(sizes, *options, strict=True):
        # A strided convolution may leave a few elements at the input's end unread. If their number is
        # symbolic, the most that it can be is computed, and the rest is cut off below.
        unread = (size + 2 * padding - dilation * (taps - 1) - 1) % stride
        extras.append(0 if call.transposed else unread if type(unread) is int else stride - 1)
    reverse = call._replace(input=grad, bias=None, transposed=not call.transposed, output_padding=extras)
    gradient: Tensor = operator_named("convolution", tf32)(reverse)
    # It is also too long where the output padding of a transposed convolution is a stride or more.
    for dim, size in enumerate(sizes, 2):
        if type(size) is not int or gradient.shape[dim] != size:
            gradient = gradient.narrow(dim, 0, size)
    return gradient


def _weight_gradient(call: ConvolutionCall[Any], grad: Tensor, channels_last: bool, tf32: bool) -> Tensor:
    input = call.input
    if call.transposed:  # Its weight is also that of the ordinary convolution from its result to its input.
        # That convolution has further positions where the output padding is a stride or more.
        further = [extra // stride for extra, stride in zip(call.output_padding, call.stride, strict=True)]
        widths = [width for count in reversed(further) for width in (0, count)]
        input, grad = grad, torch.nn.functional.pad(input, widths) if any(further) else input
    options_of_dims = list(call.weight.shape[2:]), call.stride, call.padding, call.dilation
    gradient_call = WeightGradientCall(input, grad, *options_of_dims, call.groups, channels_last)
    gradient: Tensor = operator_named(_WEIGHT_GRADIENT, tf32)(gradient_call)
    return gradient


def gradients_of(
    call: ConvolutionCall[Any], grad: Tensor, needed: Collection[str], tf32: bool
) -> dict[str, Tensor]:
    """Returns the gradients of the `needed` tensors of a call, by name."""
    call, gradients = with_an_option_for_each_dim(call), {}
    if known(grad.numel() == 0):
        return {name: grad.new_zeros(getattr(call, name).shape) for name in needed}
    if "input" in needed:
        gradients["input"] = _input_gradient(call, grad, tf32)
    if "weight" in needed:
        # Autograd would copy a gradient whose memory format is not the weight's.
        has_format = isinstance(call.weight, Tensor) and suggests_channels_last(Operand.of(call.weight))
        gradients["weight"] = _weight_gradient(call, grad, has_format, tf32)
    if "bias" in needed:
        gradients["bias"] = torch.ops.redux.sum.default(grad, [0, *range(2, grad.dim())], False)
    return gradients


def _kernel(backend: str) -> PlanProblem:
    """Returns a backend's `plan`, which also takes the plain products that `plan_convolution` may ask for."""

    def plan(problem: Any) -> Any:
        kernels = products.ProductOperator.kernels if isinstance(problem, Product) else _OWN_KERNELS
        return kernels[backend](problem)

    return plan


class _Bilinear(Operator[CallT]):
    """What both operators share."""

    kernels = {backend: _kernel(backend) for backend in products.ProductOperator.kernels}  # noqa: RUF012
    differentiable = True

    def __init__(self, tf32: bool) -> None:
        """With `tf32`, this is the private operator that rounds to TF32, which only the covers call."""
        self.tf32 = tf32
        if tf32:
            self.name = tf32_name(self.name)

    def ranking(self, problem: Any) -> Sequence[str]:
        return OPERATORS["matmul"].ranking(problem) if isinstance(problem, Product) else ("triton",)

    def why_not(self, backend: str, problem: Any) -> str | None:
        if isinstance(problem, Product):
            return OPERATORS["matmul"].why_not(backend, problem)
        if backend not in _OWN_KERNELS:
            return "takes only the convolutions that are plain matrix products"
        convolution = problem.of if isinstance(problem, WeightGradient) else problem
        is_half_on_a_gpu = convolution.arithmetic is Arithmetic.HALF and convolution.out.device.type == "cuda"
        if backend != "triton" and (convolution.tf32 or (is_half_on_a_gpu and not convolution.is_depthwise)):
            return (
                "cannot repeat the tensor cores' arithmetic, which 16-bit and TF32 convolutions on a GPU use"
            )
        return None

    def _product_rule(self, call: CallT, tangents: Mapping[str, Tensor]) -> list[Tensor]:
        """Returns a term of the result's tangent for each of the two factors that has a tangent."""
        return [
            self(call._replace(**{name: tangents[name]})) for name in self.saved_inputs if name in tangents
        ]


class ConvolutionOperator(_Bilinear[ConvolutionCall[Any]]):
    name = "convolution"
    parameters = (
        "Tensor input, Tensor weight, Tensor? bias=None, int[1] stride=1, int[1] padding=0, "
        "int[1] dilation=1, bool transposed=False, int[1] output_padding=0, int groups=1"
    )
    call_type = ConvolutionCall
    saved_inputs = "input", "weight"
    autocast_devices = ("cpu", "cuda")

    def results(self, call: ConvolutionCall[Operand]) -> Sequence[Operand]:
        return [result_of(call)]

    def plan(self, call: ConvolutionCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        plan_convolution(planner, with_an_option_for_each_dim(call), results[0], self.tf32)

    def saved_for(self, call: ConvolutionCall[Any], needed: Collection[str]) -> Sequence[str]:
        """Saves the input only for the weight's gradient, so a frozen weight keeps no activation alive."""
        return self.saved_inputs if "weight" in needed else ["weight"] if "input" in needed else []

    def backward(
        self,
        call: ConvolutionCall[Any],
        results: Sequence[Any],
        grads: Sequence[Any],
        needed: Collection[str],
    ) -> Mapping[str, Tensor]:
        return gradients_of(call, grads[0], needed, self.tf32)

    def jvp(
        self, call: ConvolutionCall[Any], results: Sequence[Any], tangents: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        terms, shape = self._product_rule(call._replace(bias=None), tangents), results[0].shape
        if "bias" in tangents:
            terms.append(broadcast(tangents["bias"].view(-1, *[1] * len(shape[2:])), shape).clone())
        return [sum(terms[1:], terms[0])]

    def vmap(self, call: ConvolutionCall[Tensor], batched: Collection[str], size: int) -> Any:
        """Makes one call if only the input is batched, and otherwise one call per sample."""
        if set(batched) != {"input"} or call.input.dim() < 2:
            return super().vmap(call, batched, size)
        return self(call._replace(input=call.input.flatten(0, 1))).unflatten(0, call.input.shape[:2])

    def autocast(self, call: ConvolutionCall[Tensor]) -> ConvolutionCall[Tensor]:
        return self.map_tensors(call, autocast_to_narrow)


class WeightGradientOperator(_Bilinear[WeightGradientCall[Any]]):
    name = _WEIGHT_GRADIENT
    parameters = (
        "Tensor input, Tensor grad, SymInt[] taps, int[] stride, int[] padding, int[] dilation, "
        "int groups, bool channels_last"
    )
    call_type = WeightGradientCall
    saved_inputs = "input", "grad"

    def results(self, call: WeightGradientCall[Operand]) -> Sequence[Operand]:
        input, grad = call.input, call.grad
        weight = laid_out(
            (grad.shape[1], input.shape[1] // call.groups, *call.taps), input, call.channels_last
        )
        expected = result_of(call.convolution(weight))
        check_same_device("convolution", input, grad)
        if not same_shape(grad.shape, expected.shape) or grad.dtype != input.dtype:
            raise RuntimeError(
                f"redux::convolution: Expected a gradient of shape {list(expected.shape)} and dtype "
                f"{input.dtype}, but got {list(grad.shape)} and {grad.dtype}"
            )
        return [weight]

    def plan(self, call: WeightGradientCall[Operand], results: Sequence[Operand], planner: Planner) -> None:
        plan_weight_gradient(planner, call.convolution(results[0]), call.grad, self.tf32)

    def backward(
        self,
        call: WeightGradientCall[Any],
        results: Sequence[Any],
        grads: Sequence[Any],
        needed: Collection[str],
    ) -> Mapping[str, Tensor]:
        convolution, gradients = call.convolution(grads[0]), {}
        if "input" in needed:
            gradients["input"] = _input_gradient(convolution, call.grad, self.tf32)
        if "grad" in needed:
            gradients["grad"] = operator_named("convolution", self.tf32)(convolution)
        return gradients

    def jvp(
        self, call: WeightGradientCall[Any], results: Sequence[Any], tangents: Mapping[str, Tensor]
    ) -> Sequence[Tensor]:
        terms = self._product_rule(call, tangents)
        return [sum(terms[1:], terms[0])]


for _tf32 in (False, True):
    register(ConvolutionOperator(_tf32))
    register(WeightGradientOperator(_tf32))
