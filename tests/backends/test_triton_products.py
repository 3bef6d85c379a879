"""Checks what the Triton planners and the compiler make of products and attention. It needs no GPU."""

import itertools
import re

import pytest
import torch
from support import H100, problem_of, run_python
from torch.utils._pytree import tree_leaves

from torch_reduce_ops._backends.triton.launch import build_to_fit
from torch_reduce_ops._operators.attention import triton as attention
from torch_reduce_ops._operators.attention.call import AttentionCall
from torch_reduce_ops._operators.products import triton as products
from torch_reduce_ops._runtime.rules import OPERATORS

GPUS = {90: H100._replace(shared_bytes=227 << 10), 86: H100._replace(architecture=86)}


def operand(*shape, dtype=torch.bfloat16):
    return shape, torch.empty(shape, device="meta").stride(), dtype, torch.device("cpu"), 0


def product_launches(problem, gpu):
    return [step.action for step in products.program_of(*products.choose(problem, gpu), gpu).steps]


def linear_launch(gpu, rows, dtype=torch.bfloat16):
    problem = problem_of("linear", operand(rows, 4096, dtype=dtype), operand(4096, 4096, dtype=dtype), None)
    return product_launches(problem, gpu)[-1]


def attention_launches(gpu, query, key, backward=False, **options):
    """Returns a call's launches by their kernels' names. `options` are fields of an AttentionCall."""
    call = AttentionCall(query, key, key, None, None, True, -1, 0, None)._replace(**options)
    op = OPERATORS["_varlen_attn" if call.is_packed else "_scaled_dot_product_attention"]
    if backward:
        statistics = operand(*query[0][:2], 3, query[0][2], dtype=torch.float32)
        op, call = (
            OPERATORS["_attention_gradients"],
            call._replace(out=query, grad=query, statistics=statistics),
        )
    steps = attention.program_of(problem_of(op.name, *op.arguments(call)), gpu).steps
    return {step.action.variant.kernel.__name__: step.action for step in steps}


def masked_launches(gpu, batch, queries, keys, backward=False, size=128):
    query, key = operand(batch, 32, queries, size), operand(batch, 8, keys, size)
    mask = operand(batch, 1, queries, keys, dtype=torch.bool)
    return attention_launches(gpu, query, key, backward, attn_mask=mask)


def paged_launches(gpu, sequences, most_keys):
    """Returns the launches that decode from a pool of 131072 keys."""
    offsets, lengths = (operand(size, dtype=torch.int32) for size in (sequences + 1, sequences))
    table = operand(sequences, -(-most_keys // 16), dtype=torch.int32)
    paging = {"cu_seq_q": offsets, "seqused_k": lengths, "block_table": table, "max_q": 1, "max_k": most_keys}
    return attention_launches(gpu, operand(sequences, 32, 128), operand(8192, 16, 8, 128), **paging)


def assert_the_cpp_runtime_knows_its_arguments(launch, kernel):
    """Checks that the kernel takes what csrc/runtime/triton.cpp passes, and at most four more zeros."""
    passed = []
    for shape, _ in launch.layouts:
        passed += ["b8", *["u32"] * len(shape), *["u64"] * len(shape)]
    types = tree_leaves(launch.variant.parameters) or ["i64"] * (
        len(launch.variant.pointers) + len(launch.integers)
    )
    passed += ["u32" if name == "i32" else "u64" for name in types[len(launch.layouts) :]]
    entry = re.search(r"\.entry \w+\(([^)]*)\)", kernel.asm["ptx"])[1]
    taken = re.findall(r"\.param (?:\.align \d+ )?\.(\w+)", entry)
    assert taken[: len(passed)] == passed and len(taken) <= len(passed) + 4
    assert kernel.metadata.global_scratch_size == 0 and kernel.metadata.num_ctas == 1
    assert len(kernel.metadata.tensordesc_meta or ()) == len(launch.layouts)
    for tiling, (shape, _) in zip(kernel.metadata.tensordesc_meta or (), launch.layouts, strict=True):
        assert len(tiling["block_size"]) == len(shape) and {"swizzle", "elem_size"} <= set(tiling)


def unset_uniform_registers(code):
    """Returns the instructions that read a uniform register too early. ptxas 12 can drop wgmma's setup."""
    written, unset = set(), []
    for name, text in re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*) ([^;]*);", code):
        read, own = [int(number) for number in re.findall(r"UR(\d+)", text)], set()
        if name.startswith("HGMMA"):
            read = [register + word for register in read for word in (2, 3)]
        elif re.match(r"(U?P[T\d], )?UR\d", text):
            first = read.pop(0)
            own = set(range(first, first + (4 if ".128" in name else 2 if re.search("64|WIDE", name) else 1)))
        elif not name.startswith("U"):
            continue
        unset += [f"{name} {text}" for register in read if register not in written]
        written |= own
    return unset


def check_machine_code(architecture):
    from backends.test_machine_code import dump
    from backends.triton_compiles import assert_additions_keep_their_order

    gpu = GPUS[architecture]

    def listing(kernel):
        with open("kernel.cubin", "wb") as file:
            file.write(kernel.asm["cubin"])
        return dump("--dump-sass", "kernel.cubin")

    def built(launch):
        kernel = build_to_fit(launch.variant, architecture, gpu.shared_bytes)
        assert kernel.metadata.shared <= gpu.shared_bytes, launch.variant
        assert not re.search(r"tf32|\batom\.|\bred\.", kernel.asm["ptx"]), launch.variant
        assert_additions_keep_their_order(kernel)
        assert_the_cpp_runtime_knows_its_arguments(launch, kernel)
        if "wgmma" in kernel.asm["ptx"]:
            assert not unset_uniform_registers(listing(kernel)), launch.variant
        return kernel

    backward = masked_launches(gpu, 8, 999, 999, backward=True)
    prefill = attention_launches(gpu, operand(2, 32, 999, 128), operand(2, 8, 999, 128))["forward_kernel"]
    paged = paged_launches(gpu, 3, 5000)
    assert "__assertfail" in built(paged["schedule_kernel"]).asm["ptx"]
    if architecture == 90:  # Two programs must fit a multiprocessor, which reserves 1 KiB for each.
        assert all(built(launch).metadata.shared <= 113 << 10 for launch in (prefill, paged["decode_kernel"]))
    for launch in (
        linear_launch(gpu, 1),
        linear_launch(gpu, 8192),
        prefill,
        paged["decode_kernel"],
        backward["query_gradient_kernel"],
        backward["key_gradient_kernel"],
    ):
        kernel = built(launch)
        loads = r"cp\.async\.bulk\.tensor" if launch.layouts else r"cp\.async\.cg.*0x10"
        assert re.search(loads, kernel.asm["ptx"]), "its loads are not whole vectors"
        code = listing(kernel)
        assert "HMMA" in code or code.count("WARPGROUP.DEPBAR") < code.count("HGMMA"), "wgmma is serialized"
    experts, matrix = operand(8, 512, 256), operand(512, 256)
    for right in (experts, matrix) if architecture == 90 else (experts,):
        problem = problem_of("_grouped_matmul", operand(999, 512), right, operand(8, dtype=torch.int32))
        check, _ = map(built, product_launches(problem, gpu))
        assert "__assertfail" in check.asm["ptx"]
    for launch in masked_launches(gpu, 1, 1, 999, size=256).values():
        built(launch)
    query, misaligned = operand(1, 2, 2, 128), (*operand(1, 2, 130, 128)[:4], 2)
    built(attention_launches(gpu, query, misaligned)["forward_kernel"])
    wide = operand(1, 2, 130, 24, dtype=torch.float32)
    for name in ("transpose_kernel", "forward_kernel") if architecture == 90 else ():
        built(attention_launches(gpu, wide, wide)[name])
    for rows in (1, 8192):
        problem = problem_of("linear", *(operand(size, 4096, dtype=torch.float32) for size in (rows, 4096)))
        (launch,) = product_launches(problem._replace(tf32=True), gpu)
        assert "tf32" in build_to_fit(launch.variant, architecture, gpu.shared_bytes).asm["ptx"]
    for dtype, name in ((torch.float32, "f32"), (torch.float64, "f64")):
        ptx = built(linear_launch(gpu, 64, dtype)).asm["ptx"]
        wanted = "mma" if (dtype, architecture) == (torch.float64, 90) else "fma"
        assert set(re.findall(rf"\b(fma|mul|add|mma)\b[.\w]*\.{name}\b", ptx)) == {wanted}, name
    for dtype, size in ((torch.bfloat16, 1), (torch.float32, 1), (torch.float64, 1), (torch.float32, 16)):
        left, right = operand(size, 1 << 22, dtype=dtype), operand(1 << 22, size, dtype=dtype)
        totals, fold = product_launches(problem_of("matmul", left, right), gpu)
        built(totals)
        built(fold)


@pytest.mark.parametrize("architecture", GPUS)
def test_machine_code(architecture, tmp_path):
    script = f"""
        import os
        from backends.test_triton_products import check_machine_code
        import backends.test_machine_code, backends.triton_compiles

        os.chdir({str(tmp_path)!r})
        check_machine_code({architecture})
    """
    run_python(script=script, TRITON_INTERPRET="0")


def test_many_sizes_need_few_kernels():
    gpu, sizes = GPUS[90], [*range(1, 300), *range(300, 9000, 37)]
    assert len({linear_launch(gpu, rows).variant for rows in sizes}) <= 20


def test_a_rotary_embedding_needs_one_kernel_for_every_length():
    def variant(length):
        frequencies, positions = (
            operand(1, 64, 1, dtype=torch.float32),
            operand(1, 1, length, dtype=torch.float32),
        )
        return product_launches(problem_of("matmul", frequencies, positions), GPUS[90])[0].variant

    assert len({variant(length) for length in (1, 2, 100, 333, 2048)}) == 1


def test_attention_plans_the_same_kernels_for_every_length():
    def variants(launches):
        return tuple(launch.variant for launch in launches.values())

    for gpu, queries in itertools.product(GPUS.values(), ([1], [2, 17, 3000])):
        sizes = list(itertools.product((1, 7, 300), queries, (1, 63, 1025, 70_000)))
        for backward in (False, True):
            assert len({variants(masked_launches(gpu, *size, backward)) for size in sizes}) == 1
        assert len({variants(paged_launches(gpu, batch, keys)) for batch, _, keys in sizes}) == 1


def test_one_long_sequence_among_short_ones_does_not_size_the_launch():
    assert paged_launches(GPUS[90], 64, 131_072)["decode_kernel"].programs <= 10 * H100.multiprocessors


def test_a_float32_value_head_takes_kernels_that_read_whole_vectors():
    x, weight, grad = (operand(*shape, dtype=torch.float32) for shape in [(65536, 768), (1, 768), (65536, 1)])
    assert products.choose(problem_of("linear", x, weight, None), GPUS[90])[0] is products.tma
    transposed = (1, 65536), (1, 1), *grad[2:]
    assert products.choose(problem_of("matmul", transposed, x), GPUS[90])[1].columns == 768
