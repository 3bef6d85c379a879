"""Programs that test_distributed.py starts on several ranks."""

import datetime
import os
import sys

import torch
import torch.distributed as dist


def start(timeout=120):
    """Joins the group that the command line names (backend, device, file), and returns the device."""
    backend, device, store = sys.argv[1:]
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    limit = datetime.timedelta(seconds=timeout)
    dist.init_process_group(backend, f"file://{store}", limit, count, rank)
    torch.manual_seed(0)  # Every rank makes the same whole tensors.
    return device
