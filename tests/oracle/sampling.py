"""The draws of docs/sampling.md."""

import numpy as np
import torch

from .products import fma

f32, u64 = np.float32, np.uint64
LOG_POLYNOMIAL = f32(
    [1, -0.5000009, 0.33334112, -0.24982451, 0.19929057, -0.17132387, 0.15984096, -0.10188586]
)


def philox(counter, key):
    """Takes four words and two, and returns four."""
    (a, b, c, d), (low, high), word = map(u64, counter), map(u64, key), u64(2**32)
    for turn in map(u64, range(10)):
        first, second = a * u64(0xD2511F53), c * u64(0xCD9E8D57)
        a = second // word ^ b ^ (low + turn * u64(0x9E3779B9)) % word
        c = first // word ^ d ^ (high + turn * u64(0xBB67AE85)) % word
        b, d = second % word, first % word
    return a, b, c, d


def log(x, x_minus_one):
    fraction, n = np.frexp(x)
    is_low = fraction < f32(0.5**0.5)
    fraction, n = np.where(is_low, fraction * 2, fraction), n - is_low
    f, polynomial = np.where(n == 0, x_minus_one, fraction - 1), LOG_POLYNOMIAL[-1]
    for coefficient in LOG_POLYNOMIAL[-2::-1]:
        polynomial = fma(f, polynomial, coefficient)
    return fma(f, polynomial, n.astype(f32) * f32(np.log(2)))


def gumbel_of_words(words):
    uniform = np.minimum((words.astype(f32) + f32(0.5)) / f32(2**32), np.nextafter(f32(1), f32(0)))
    exponential = -log(1 - uniform, -uniform)
    return -log(exponential, exponential - 1)


def gumbel(seeds, positions, width):
    seeds, positions = (each.cpu().numpy().astype(u64)[..., None] for each in (seeds, positions))
    index, word = np.arange(width), u64(2**32)
    words = philox((index // 4, 0, positions % word, positions // word), (seeds % word, seeds // word))
    return gumbel_of_words(np.choose(index % 4, words))


def sample(logits, seeds, positions, *, temperature=1.0):
    noise = gumbel(seeds, positions, logits.shape[-1]) * f32(temperature)
    return torch.as_tensor((logits.detach().cpu().float().numpy() + noise).argmax(-1))


EXPECTED = {"sample": sample}
