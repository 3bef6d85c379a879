"""The convolutions' Triton kernels compile for real GPUs, and load whole vectors there. It needs no GPU."""

import re
from unittest import mock

import pytest
import torch
from support import H100, problem_of, run_python


def compiled(architecture, op, *arguments):
    """Returns the PTX of each launch of a call, by the name of its kernel."""
    from torch_reduce_ops._backends.triton import launch
    from torch_reduce_ops._operators.convolution import triton as planner

    gpu = H100._replace(architecture=architecture, shared_bytes=(227 if architecture == 90 else 99) << 10)
    with (
        mock.patch.object(planner, "target_of", lambda device: gpu),
        mock.patch.object(planner.general, "tiles_agree"),
    ):
        steps = planner.plan(problem_of(op, *arguments)).steps
    kernels = [launch.build_to_fit(step.action.variant, architecture, gpu.shared_bytes) for step in steps]
    assert all(kernel.metadata.shared <= gpu.shared_bytes for kernel in kernels)
    return {kernel.name: kernel.asm["ptx"] for kernel in kernels}


def compile_each_kernel():
    for architecture, dtype, groups in (
        (90, torch.bfloat16, 1),
        (90, torch.bfloat16, 64),
        (80, torch.float16, 1),
        (80, torch.float64, 1),
    ):
        input = torch.empty(64, 64, 20, 20, dtype=dtype).to(memory_format=torch.channels_last)
        weight, options = torch.empty(64, 64 // groups, 3, 3, dtype=dtype), [(1, 1)] * 3
        kernels = compiled(architecture, "convolution", input, weight, None, *options, False, (0,), groups)
        kernels |= compiled(
            architecture, "_convolution_weight_gradient", input, input, (3, 3), *options, groups, False
        )
        assert len(kernels) == 4 and not any(re.search(r"\b(atom|red)\.", ptx) for ptx in kernels.values())
        if groups > 1:  # A strip of 8 positions and 3 taps reads 10 elements, and 3 weights.
            assert kernels["depthwise_kernel"].count("ld.global") == 13
        elif dtype.itemsize == 2:
            for name in ("convolution_kernel", "weight_gradient_kernel"):
                assert (
                    "cp.async.cg" in kernels[name]
                    and "mma" in kernels[name]
                    and "ld.global" not in kernels[name]
                )


@pytest.mark.slow
def test_each_kernel_compiles():
    pytest.importorskip("triton")
    script = "from backends.test_triton_convolutions import compile_each_kernel; compile_each_kernel()"
    run_python(script=script, TRITON_INTERPRET="0")
