"""Builds the `cpu`, `cuda` and `cublaslt` backends, and records why one was left out."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from setuptools import Extension, setup
from setuptools.command.build_py import build_py
from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent
PACKAGE = "torch_reduce_ops._backends"
BACKENDS = "cpu", "cuda", "cublaslt"
ARCHITECTURES_WITHOUT_A_GPU = "8.0;9.0+PTX"
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
# A fused multiply-add would change the bits of a norm.
CXX_FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno"]
CXX_FLAGS += ["-fno-trapping-math", "-fvisibility=hidden", "-Wno-psabi"]
CXX_FLAGS += ["-Werror=switch"]  # A switch over an enum must name every value.
CXX_FLAGS += ["-DTORCH_TARGET_VERSION=0x020b000000000000"]
NVCC_FLAGS = ["-std=c++17", "-O3", "--fmad=false", "-Xfatbin=-compress-all", "-Xcompiler=-Werror=switch"]

CUDA_BUILD_FAILED = """
The CUDA kernels of torch_reduce_ops failed to build: {error}

nvcc is in {home}, and the torch of this build is {torch} for CUDA {cuda}.
- If their major versions differ, install your torch first and run
  `pip install --no-build-isolation .`, or point CUDA_HOME at a matching toolkit.
- To install without the cuda backend, set REDUX_BUILD_CUDA=0.
"""


def find_cuda_home() -> str | None:
    """Asks nvcc itself: torch guesses wrongly when nvcc is a link or a wrapper script."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    candidates = [f"{home}/bin/nvcc"] if home else []
    nvcc = next(filter(None, map(shutil.which, [*candidates, "nvcc", "/usr/local/cuda/bin/nvcc"])), None)
    if nvcc is None:
        return None
    steps = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True)
    here = re.search(r"_HERE_=(.+)", steps.stderr)
    return str((Path(here[1].strip()) if here else Path(nvcc).resolve().parent).resolve().parent)


def reasons_to_leave_out() -> dict[str, str]:
    compiler = (os.environ.get("CXX") or "c++").split()[0]
    if sys.platform != "linux":
        return dict.fromkeys(BACKENDS, "it is built only on Linux")
    if FREE_THREADED:
        return dict.fromkeys(BACKENDS, "free-threaded Python lacks the limited API")
    if shutil.which(compiler) is None:
        return dict.fromkeys(BACKENDS, f"no C++ compiler ({compiler}) was found at install")
    if os.environ.get("REDUX_BUILD_CUDA", "").strip() == "0":
        return {"cuda": "REDUX_BUILD_CUDA=0 was set at install"}
    if torch.version.cuda is None:
        return {"cuda": f"torch {torch.__version__} had no CUDA at install"}
    if CUDA_HOME is None:
        return {"cuda": "nvcc was not found at install"}
    return {}


def files(*patterns: str) -> list[str]:
    return [str(path.relative_to(ROOT)) for pattern in patterns for path in sorted(ROOT.glob(pattern))]


def cpp_kernels_extension(backend: str) -> Extension:
    """The library of `cpu` or of `cublaslt`. The latter finds cuBLASLt when it runs, and needs no nvcc."""
    extension: Extension = cpp_extension.CppExtension(
        f"{PACKAGE}._{backend}_kernels",
        files(f"csrc/{backend}/**/*.cpp", f"csrc/bindings/{backend}_module.cpp"),
        depends=files("csrc/common/**/*.h", f"csrc/{backend}/**/*.h", "csrc/bindings/*.h"),
        include_dirs=[str(ROOT / "csrc")],
        extra_compile_args={"cxx": CXX_FLAGS.copy()},
        py_limited_api=True,
    )
    return extension


def runtime_extension() -> Extension:
    """The C++ runtime, which is the only library on torch's C++ ABI. The package works without it."""
    extension: Extension = cpp_extension.CppExtension(
        f"{PACKAGE}._runtime_" + re.sub(r"\W", "_", torch.__version__),
        files("csrc/bindings/runtime_module.cpp"),
        depends=files("csrc/common/*.h", "csrc/runtime/*", "csrc/switch/*", "csrc/bindings/*"),
        include_dirs=[str(ROOT / "csrc")],
        extra_compile_args={"cxx": ["-O2", "-g0", "-ffp-contract=off", "-fvisibility=hidden"]},
        py_limited_api=True,
        optional=True,
    )
    return extension


def cuda_extension() -> Extension:
    cpp_extension.CUDA_HOME = CUDA_HOME
    if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
        os.environ["TORCH_CUDA_ARCH_LIST"] = ARCHITECTURES_WITHOUT_A_GPU
    extension: Extension = cpp_extension.CUDAExtension(
        f"{PACKAGE}._cuda_kernels",
        files("csrc/cuda/**/*.cu", "csrc/bindings/cuda_module.cpp"),
        depends=files("csrc/common/**/*.h", "csrc/cuda/**/*.*h", "csrc/bindings/*.h"),
        include_dirs=[str(ROOT / "csrc")],
        extra_compile_args={"cxx": CXX_FLAGS.copy(), "nvcc": NVCC_FLAGS.copy()},
        py_limited_api=True,
    )
    # It calls nothing in torch. With its own CUDA runtime, it loads beside any torch.
    extension.libraries = ["cudart_static", "dl", "pthread", "rt"]
    return extension


class BuildPython(build_py):
    def run(self) -> None:
        super().run()
        for root in (ROOT, Path(self.build_lib)):
            folder = root.joinpath(*PACKAGE.split("."))
            if not os.access(folder, os.W_OK):
                continue
            # A library left by an earlier build may be for other sources, or another architecture.
            for stale in folder.glob("_*.so"):
                stale.unlink()
            (folder / "left_out.json").write_text(json.dumps(LEFT_OUT))


class BuildKernels(cpp_extension.BuildExtension):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.force = True  # Ninja knows what is up to date, flags included; setuptools does not.

    def run(self) -> None:
        super().run()
        # In a checkout, Python imports the checkout before what is installed.
        if os.access(ROOT, os.W_OK):
            self.copy_extensions_to_source()

    def build_extensions(self) -> None:
        self._building = "cuda"  # torch first compares its CUDA version with nvcc's.
        try:
            super().build_extensions()
        except Exception as error:
            if "cuda" in LEFT_OUT or "cuda" not in self._building:
                raise
            versions = {"torch": torch.__version__, "cuda": torch.version.cuda}
            raise SystemExit(CUDA_BUILD_FAILED.format(error=error, home=CUDA_HOME, **versions)) from error

    def build_extension(self, extension: Extension) -> None:
        self._building = extension.name
        try:
            super().build_extension(extension)
        except Exception as error:
            if not extension.optional:
                raise
            self.warn(f"calls will take more host time, since {extension.name} failed to build: {error}")


CUDA_HOME = find_cuda_home()
LEFT_OUT = reasons_to_leave_out()
EXTENSIONS: list[tuple[str, Callable[[], Extension]]] = [
    ("cuda", cuda_extension),
    ("cublaslt", partial(cpp_kernels_extension, "cublaslt")),
    ("cpu", partial(cpp_kernels_extension, "cpu")),
    ("cpu", runtime_extension),
]

setup(
    license="MIT",
    ext_modules=[make() for backend, make in EXTENSIONS if backend not in LEFT_OUT],
    cmdclass={"build_py": BuildPython, "build_ext": BuildKernels},
    options={} if FREE_THREADED else {"bdist_wheel": {"py_limited_api": "cp310"}},
)
