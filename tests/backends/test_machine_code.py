"""What can be checked of the GPU kernels' machine code with no GPU."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from support import H100, needs_dsl, problem_of, run_python

ARCHITECTURES = [80, 86, 89, 90, 100, 120]
CSRC = Path(__file__).parents[2] / "csrc"

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")


def dump(*options):
    import triton

    tools = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
    command = [shutil.which("cuobjdump") or tools / "cuobjdump", *options]
    return subprocess.run(
        command, capture_output=True, text=True, check=True, env={"PATH": str(tools)}
    ).stdout


def assert_nothing_is_fused(binary):
    """ptxas has fused a product with an addition where the PTX forbade it."""
    code = dump("--dump-sass", binary)
    assert re.search(r"\b[FD]MUL", code) and not re.search(r"\b[FD]FMA", code), binary


def squares(dtype=torch.float32):
    """Sums of squares, without the root, whose own steps are fused multiply-adds."""
    for shape, dim in (((999, 128), 1), ((999, 8192), 1), ((64, 4096), 0)):
        input = shape, (shape[1], 1), dtype, torch.device("cpu"), 0
        yield problem_of("_sum_of_squares", input, dim)


def test_triton_fuses_no_square_with_an_addition(tmp_path):
    script = """
        import pathlib, sys
        from backends.test_machine_code import ARCHITECTURES, assert_nothing_is_fused, squares
        from support import H100
        from torch_reduce_ops._backends.triton import launch
        from torch_reduce_ops._operators.reduce.triton import plan

        binary = pathlib.Path(sys.argv[1])
        for architecture in ARCHITECTURES:
            for problem in squares():
                variant = plan(problem, H100._replace(architecture=architecture)).steps[0].action.variant
                binary.write_bytes(launch.build(variant, architecture).asm["cubin"])
                assert_nothing_is_fused(binary)
    """
    run_python(str(tmp_path / "kernel.cubin"), script=script, TRITON_INTERPRET="0")


@needs_dsl
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.slow
def test_cute_fuses_no_square_with_an_addition(architecture, tmp_path):
    from torch_reduce_ops._backends.cute.dsl.entry import compile_launch
    from torch_reduce_ops._operators.reduce.cute import plan

    for problem in squares():
        launch = plan(problem, H100._replace(architecture=architecture)).steps[0].action.launches[0]
        compiled = compile_launch(launch, architecture, f"--keep-cubin --dump-dir {tmp_path}")
        (tmp_path / "kernel").write_bytes(compiled.__cubin__)
        assert_nothing_is_fused(tmp_path / "kernel")


def nvcc(*arguments):
    flags = re.search(r"NVCC_FLAGS = \[(.*)\]", (CSRC.parent / "setup.py").read_text())[1]
    headers = [f"-I{CSRC}", f"-I{Path(torch.__file__).parent / 'include'}"]
    subprocess.run(["nvcc", *re.findall(r'"(.*?)"', flags), *headers, *arguments], check=True)


@needs_nvcc
@pytest.mark.parametrize(
    "source", ["add/add.cu", "reduce/instances/bfloat16.cu", "rows/instances/bfloat16.cu"]
)
@pytest.mark.slow
def test_the_kernels_compile_without_hoppers_instructions(source, tmp_path):
    """One dtype instantiates every family of kernels. Building them all for sm_80 would take five minutes."""
    binary = tmp_path / "kernels.cubin"
    nvcc(
        "--expt-relaxed-constexpr",
        "-arch=sm_80",
        "-Xptxas=-O0",
        "-cubin",
        CSRC / "cuda" / source,
        "-o",
        binary,
    )
    assert "Function" in dump("--dump-resource-usage", binary)


@needs_nvcc
@pytest.mark.slow
def test_nvcc_fuses_no_square_with_an_addition(tmp_path):
    source, binary = tmp_path / "squares.cu", tmp_path / "squares.fatbin"
    source.write_text("""
        #include "cuda/reduce/wordwise.cuh"
        using namespace redux;
        __global__ void squares(const cuda::Words<16>* input, float* out) {
          *out = cuda::reduce_words<Reducer<float, Lift::kSquare, Add<float>, float>>(*input, 0);
        }
    """)
    targets = [f"-gencode=arch=compute_{each},code=sm_{each}" for each in ARCHITECTURES]
    nvcc(*targets, "-fatbin", source, "-o", binary)
    assert_nothing_is_fused(binary)


def test_vector_loads_stay_whole():
    """A compiler may turn a 16-byte copy into 16 loads, and no result would show it."""
    library = importlib.util.find_spec("torch_reduce_ops._backends._cuda_kernels")
    if library is None:
        pytest.skip("the cuda backend was not built")
    names = set(re.findall(r"Function (\w+):", dump("--dump-resource-usage", library.origin)))
    wanted = r"((short|long|shifted)_rows|7columns).*BFloat16.*LiftE0.*AddIf|add_units.*HalfELi8"
    chosen = ",".join(name for name in names if re.search(wanted, name))
    bodies = dump("--dump-sass", "--function", chosen, library.origin).split("Function : ")[1:]
    assert len(bodies) >= 9
    for body in bodies:
        assert len(re.findall(r"LDG\S*\.128", body)) >= 2 and "LDG.E.U8" not in body, body.split()[0]
