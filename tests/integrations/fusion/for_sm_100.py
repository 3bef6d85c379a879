"""Compiles for sm_100 the kernels that interpreted.py has written to a folder, and looks for fused products.

There the compiler multiplies in pairs, and ptxas 12.9 fuses such a pair with the addition after it. This is
a program of its own, since the tests' Triton is interpreted.
"""

import ast
import re
import runpy
import sys
from pathlib import Path

import triton
from backends.test_machine_code import dump
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

for path in sorted(Path(sys.argv[1]).glob("*.txt")):
    name, code = re.search(
        r"async_compile\.triton\('(\w+)', '''(.*?)'''", path.read_text(), re.DOTALL
    ).groups()
    signature = ast.literal_eval(re.search(r"'signature': (\{.*?\})", code)[1])
    code = re.sub(
        r"@triton_heuristics.*?\n\)\n|triton_helpers\.set_driver_to_cpu\(\)", "", code, flags=re.DOTALL
    )
    # A root's own steps are fused multiply-adds.
    path.with_suffix(".py").write_text(code.replace("sqrt.rn.f32", "abs.f32"))
    kernel = runpy.run_path(str(path.with_suffix(".py")))[name]
    aligned = {
        (index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if "*" in kind
    }
    source = ASTSource(kernel, signature, {"XBLOCK": 8}, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", 100, 32), {"enable_fp_fusion": False})
    path.with_suffix(".cubin").write_bytes(compiled.asm["cubin"])
    print(*set(re.findall(r"\bF(?:MUL|FMA)\w*", dump("--dump-sass", path.with_suffix(".cubin")))))
