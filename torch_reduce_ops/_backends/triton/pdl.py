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
    """Waits for the previous kernel, unless `early` is nonzero.

    An early launch needs nothing from the previous kernel, and runs beside it. Only its last program waits,
    so that it cannot end before that kernel does.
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
    """Lets the next kernel start at once, and only then waits for the previous one's partials."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def wait_for_previous(PDL: tl.constexpr):
    """Waits for the previous kernel, in a program of an early launch that does need its results."""
    if PDL:
        gdc_wait()
