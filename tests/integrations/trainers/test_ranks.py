"""A prepared trainer ends with the same weights on 1, 2 and 3 ranks, which torchrun starts."""

import torch
from support import LOOPBACK, run_python

from . import runs

RESUMED = [
    "sft",
    "sft-lora",
    "sft-fsdp2",
    "plain-streamed",
    "grpo",
    "grpo-continuous",
    "grpo-reused",
    "grpo-fsdp2",
]


def test_the_weights_do_not_depend_on_the_ranks_or_on_resuming(device, tmp_path):
    launch = "-m torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    program = "-m", "integrations.trainers.runs", device, str(tmp_path)
    names = {1: [*runs.RUNS], 2: [*runs.RUNS], 3: [*runs.RUNS, *(f"{name}+" for name in RESUMED)]}
    if device == "cuda":  # A checkpoint under FSDP2 needs DTensor's all-gather, which gloo lacks for CUDA.
        names = {ranks: [name for name in names[ranks] if "fsdp2" not in name] for ranks in names}
    for ranks in names:
        run_python(*launch.split(), f"--nproc-per-node={ranks}", *program, *names[ranks], **LOOPBACK)

    def weights(name, ranks, rank):
        return torch.cat(
            [each.flatten() for each in torch.load(tmp_path / f"{name}-{ranks}-{rank}.pt").values()]
        )

    for ranks in names:
        for name in names[ranks]:
            expected = weights(name.removesuffix("+").removesuffix("-fsdp2"), 1, 0)
            assert expected.isfinite().all()
            for rank in range(ranks):
                assert torch.equal(weights(name, ranks, rank), expected), f"{name} on rank {rank} of {ranks}"
