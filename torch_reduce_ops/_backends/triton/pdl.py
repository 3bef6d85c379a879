"""Programmatic dependent launch (PDL): on sm_90 and later, a kernel can start before the previous one ends.

`gdc_launch_dependents` lets the next kernel in the stream start. `gdc_wait` waits until the previous one has
ended and its writes are visible. A kernel that is launched with PDL must call one of the `begin_` functions
before it touches global memory. Without PDL, they all do nothing.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def begin_launch(early, PDL: tl.constexpr):
    """Waits for the previous kernel, unless `early` is nonzero, and lets the next kernel start.

    An early launch runs beside the previous kernel. That is safe only if it needs nothing that kernel writes,
    or calls `wait_for_previous` before it does. Its last program always waits, so that the launch cannot end
    before the previous kernel has ended.
    """
    if PDL:
        if early != 0:
            gdc_launch_dependents()
            if tl.program_id(0) == tl.num_programs(0) - 1:
                gdc_wait()
        else:
            # Waiting comes first, so that a later early launch finds the input ready.
            gdc_wait()
            gdc_launch_dependents()


@triton.jit
def begin_fold(PDL: tl.constexpr):
    """Begins a fold, which is a kernel that combines the partial totals that the previous kernel wrote.

    It lets the next kernel start at once, and only then waits for the previous one.
    """
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def wait_for_previous(PDL: tl.constexpr):
    """Waits for the previous kernel, in a program of an early launch that does need its results."""
    if PDL:
        gdc_wait()
