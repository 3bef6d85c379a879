"""`all_reduce` of 16 MB against gloo: torchrun --nproc-per-node=2 -m benchmarks.all_reduce"""

from __future__ import annotations

import statistics
import time
from functools import partial

import torch
import torch.distributed as dist

import torch_reduce_ops


def main() -> None:
    dist.init_process_group("gloo")
    tensor = torch.zeros(4_000_000)
    calls = {"ours": partial(torch_reduce_ops.distributed.all_reduce, "sum"), "gloo": dist.all_reduce}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(30):
        for name, call in calls.items():
            dist.barrier()
            start = time.perf_counter()
            call(tensor)  # type: ignore[operator]
            dist.barrier()
            times[name].append(time.perf_counter() - start)
    ours, gloo = (1000 * statistics.median(each) for each in times.values())
    if dist.get_rank() == 0:
        print(
            f"{dist.get_world_size()} ranks: ours {ours:.1f} ms, gloo {gloo:.1f} ms, ratio {ours / gloo:.2f}"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
