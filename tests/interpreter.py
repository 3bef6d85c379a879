"""Speeds up Triton's interpreter, in which the tests run the Triton kernels when there is no GPU."""

import dataclasses
from functools import cache


@cache
def hasten():
    """Removes work that checks nothing, and that would take over half its time."""
    from triton.runtime import interpreter

    # It tests every 32-bit operation for overflow, and then drops the answer unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It builds its table of NumPy's dtypes anew for every value. We keep each answer under the dtype's name,
    # since a pointer's dtype cannot be hashed.
    numpy_dtype, known = interpreter._get_np_dtype, {}

    def numpy_dtype_once(dtype):
        name = dtype.scalar.name
        if name not in known:
            known[name] = numpy_dtype(dtype)
        return known[name]

    interpreter._get_np_dtype = numpy_dtype_once

    # It patches `triton.language` anew for each nested call, where once for each launch is enough.
    if not hasattr(interpreter, "_patch_lang"):
        return
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh
