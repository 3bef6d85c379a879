"""The folds that csrc/cuda/reduce/fold_plan.h plans are launches that a GPU can take. Needs no GPU."""

import shutil
import subprocess
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "csrc"

PROGRAM = """
#include <cassert>
#include "cuda/reduce/fold_plan.h"
using namespace redux;
using namespace redux::cuda;

void check_launch(const LaunchConfig& config, int64_t rows, int64_t per_chunk, int64_t most_threads) {
  const int64_t threads = config.block_x * config.block_y * config.block_z;
  assert(threads % kWarp == 0 && threads <= most_threads && config.shared_bytes <= 48 << 10);
  assert(config.block_x >= per_chunk && config.block_x == next_power_of_two(config.block_x));
  assert(config.blocks == ceil_div(rows, config.block_y));
}

void check(int64_t rows, int64_t length, int64_t split_length, ReducerTraits traits, Pdl pdl) {
  FoldPlan plan = plan_fold(rows, length, split_length, traits, 132, pdl);
  const int64_t splits = ceil_div(length, split_length), per_chunk = plan.params.splits_per_chunk;
  const int64_t partial_bytes = splits > 1 ? rows * splits * traits.accumulator_bytes : 0;
  check_launch(plan.last, rows, per_chunk, kMaxThreads);
  // An ordered fold's trees are whole chunks, unless one tree covers the row.
  assert(traits.ordered ? per_chunk * split_length == kChunk || per_chunk >= splits : per_chunk == 1);
  if (!plan.is_concurrent) return assert(plan.scratch_bytes == partial_bytes);

  assert(traits.ordered && pdl != Pdl::kOff);
  assert(plan.scratch_bytes >= partial_bytes + rows * kProgressBytes);
  assert(plan.last.block_y == 1 && plan.concurrent.block_y == 1);
  check_launch(plan.concurrent, rows, per_chunk, kMaxConcurrentFoldThreads);
  widen_polls(plan, traits);
  check_launch(plan.concurrent, rows, per_chunk, kMaxConcurrentFoldThreads);
}

int main() {
  const ReducerTraits sum{4, 4, true, false}, wide_sum{8, 8, true, false}, argmax{4, 16, false, true};
  for (const ReducerTraits& traits : {sum, wide_sum, argmax})
    for (Pdl pdl : {Pdl::kOff, Pdl::kWait})
      for (int64_t rows : {1, 7, 32, 33, 3000, 100000})
        for (int64_t split_length = kChunk / kWarp; split_length <= kChunk; split_length *= 2)
          for (int64_t length = 5; length < int64_t(1) << 32; length += length / 3)
            check(rows, length, split_length, traits, pdl);
  assert(plan_fold(1, 1 << 26, kChunk, sum, 132, Pdl::kWait).is_concurrent);
}
"""


@pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")
def test_every_fold_fits_a_gpu_and_covers_its_rows(tmp_path):
    command = ["c++", "-std=c++17", f"-I{CSRC}", "-xc++", "-", "-o", tmp_path / "folds"]
    subprocess.run(command, input=PROGRAM, text=True, check=True)
    subprocess.run([tmp_path / "folds"], check=True)
