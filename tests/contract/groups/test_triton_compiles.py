"""Compiles the Triton kernels of groups, scatters and the scan for sm_90, with no GPU."""

from support import run_python


def test_they_compile_with_their_assertions_and_wide_accesses():
    """It runs in a process of its own, since the tests' Triton is interpreted."""
    script = """
        from unittest import mock

        import torch
        from support import H100, plan_of

        from torch_reduce_ops._backends import triton
        from torch_reduce_ops._backends.triton.launch import Launch, build

        mock.patch.multiple(triton, target_of=lambda device: H100, why_not=lambda device: None).start()

        from backends.triton_compiles import assert_additions_keep_their_order

        def ptx_of(op, *arguments):
            steps = plan_of(op, *arguments, backend="triton").program.steps
            kernels = [build(step.action.variant, 90) for step in steps if isinstance(step.action, Launch)]
            for kernel in kernels:
                assert_additions_keep_their_order(kernel)
                # Far more lines would mean a layout in which every thread holds a whole row.
                assert kernel.asm["ptx"].count("\\n") < 40_000
            return [kernel.asm["ptx"] for kernel in kernels]

        index, rows = torch.empty(9000, dtype=torch.int64), torch.empty(9000, 64, dtype=torch.bfloat16)
        wide = ptx_of("group_reduce", "vector_norm", rows, index, 9)
        assert "ld.global.v" in wide[0] and "__assertfail" in wide[-1]
        assert "__assertfail" in ptx_of("segment_reduce", "amin", index[:100], index)[-1]
        scan = ptx_of("cumsum", torch.empty(1 << 20, dtype=torch.bfloat16), 0)
        assert "ld.global.v" in scan[0] and "__assertfail" not in scan[-1]

        for count in (9, 90_000):
            entries = index.new_empty(count), rows.new_empty(count, 64)
            scatter = ptx_of("_scatter_", rows, *entries, 0, "index_add", "mean", True, 1.0)
            assert "__assertfail" in scatter[0] and "st.global.v" in scatter[-1]
        for entries, destinations in ((9, 1 << 30), (9000, 9)):
            assert ptx_of("_last_writes", index[:entries], 0, destinations)
    """
    run_python(script=script, TRITON_INTERPRET="0")
