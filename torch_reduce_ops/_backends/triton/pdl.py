"""Programmatic dependent launch: on sm_90 and later, a kernel starts before the previous one ends."""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def begin_launch(early, PDL: tl.constexpr):
    """An `early` launch needs nothing from the one before; only its last program waits for it."""
    if PDL:
        if early != 0:
            gdc_launch_dependents()
            if tl.program_id(0) == tl.num_programs(0) - 1:
                gdc_wait()
        else:
            # In this order, so that a later early launch finds the input ready.
            gdc_wait()
            gdc_launch_dependents()


@triton.jit
def begin_fold(PDL: tl.constexpr):
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def wait_for_previous(PDL: tl.constexpr):
    """For a program of an early launch that does need something from the one before."""
    if PDL:
        gdc_wait()
