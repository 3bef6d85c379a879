"""The command `verify`, which loads a language model and checks it in plain torch and under `invariant`."""

from __future__ import annotations

import argparse
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from .._integrations.switch import invariant

SUMMARY = "runs a language model of transformers in every way, and counts the tokens whose logits change"

_HOLDS, _CHANGED, _CANNOT_RUN = range(3)  # The exit statuses.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="NAME_OR_FOLDER", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--device", help="default: cuda if there is a GPU, and otherwise cpu")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto")
    parser.add_argument("--attn-implementation", help="default: the model's own")
    parser.add_argument("--length", type=int, help="of the sequence, in tokens")
    parser.add_argument("--trust-remote-code", action="store_true", help="let the model run code of its own")


def _load(args: argparse.Namespace) -> Any:
    import transformers

    loader: Any = transformers.AutoModelForCausalLM
    model = loader.from_pretrained(
        args.model,
        dtype=args.dtype,
        attn_implementation=args.attn_implementation,
        trust_remote_code=args.trust_remote_code,
    )
    return model.to(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def _give_up(reason: str) -> int:
    print(f"python -m torch_reduce_ops verify: {reason}", file=sys.stderr)
    return _CANNOT_RUN


def run(args: argparse.Namespace) -> int:
    """Prints the two tables, and returns the exit status."""
    if find_spec("transformers") is None:
        return _give_up("it needs transformers. Install the extra [huggingface]")
    if args.model.startswith((".", "/")) and not Path(args.model).is_dir():
        return _give_up(f"there is no folder {args.model}")
    from ..huggingface._verify import one_line, verify

    try:
        model = _load(args)
    except Exception as error:
        if "trust_remote_code" in str(error):
            return _give_up(f"{args.model} has code of its own. If you trust it, pass --trust-remote-code")
        return _give_up(f"cannot load {args.model}: {one_line(error)}")
    try:
        plain = verify(model, length=args.length, progress=True)
        print(plain, end="\n\n", flush=True)
        with warnings.catch_warnings(record=True) as caught, invariant():
            warnings.filterwarnings("always", "torch_reduce_ops")
            ours = verify(model, length=args.length, progress=True)
    except Exception as error:
        return _give_up(f"cannot run {args.model}: {one_line(error)}")
    print(ours)
    for message in (str(warning.message) for warning in caught):
        if message.startswith("torch_reduce_ops"):
            print(f"\n{message}")
    # A way that only plain torch can run has changed too.
    holds = not any(ours.mismatches.values()) and plain.mismatches.keys() <= ours.mismatches.keys()
    return _HOLDS if holds else _CHANGED
