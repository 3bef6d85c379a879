"""The row operators and their gradients, as docs/rows.md writes them."""

import math
from functools import partial

import numpy as np
import torch

from .common import convert, fixed_order, to_numpy, to_torch

f32 = np.float32


def hex32(text):
    return f32(float.fromhex(text))


def fma(a, b, c):
    """In float32. The 64 digits of a long double do not always hold the sum, so ties are settled apart."""
    product = np.asarray(a, np.float64) * np.asarray(b, np.float64)
    total = product + np.asarray(c, np.float64)
    lost = (np.asarray(product, np.longdouble) - total) + c
    lost = np.where(np.abs(product) < np.abs(c), (np.asarray(c, np.longdouble) - total) + product, lost)
    is_tie = (np.asarray(total).view(np.int64) & (2**29 - 1)) == 2**28
    return np.where(
        is_tie & (lost != 0), np.nextafter(total, np.sign(lost).astype(float) * np.inf), total
    ).astype(f32)


def exp(x):
    if x.dtype == np.float64:
        x = np.maximum(x, -746)
        n = np.rint(x * float.fromhex("0x1.71547652b82fep0"))
        r = (x - n * float.fromhex("0x1.62e42feep-1")) - n * float.fromhex("0x1.a39ef35793c76p-33")
        series = np.zeros_like(r)
        for power in range(13, 1, -1):
            series = series * r + 1 / math.factorial(power)
        return np.ldexp(1 + (r + r * r * series), np.nan_to_num(n).astype(int))
    x = np.maximum(x, f32(-104.5))
    n = fma(x, hex32("0x1.715476p0"), f32(12583039)) - f32(12583039)
    r = fma(n, hex32("0x1.05c61p-29"), fma(n, hex32("-0x1.62e43p-1"), x))
    p = hex32("0x1.6a242cp-10")
    for coefficient in ("0x1.1239e8p-7", "0x1.5558f2p-5", "0x1.555492p-3", "0x1.fffffcp-2", "1", "1"):
        p = fma(p, r, hex32(coefficient))
    return (p * 2.0 ** n.astype(float)).astype(f32)


def log(x):
    kind, double = x.dtype.type, x.dtype == np.float64
    mantissa, n = np.frexp(x)
    below = mantissa < kind(math.sqrt(0.5))
    f, n = np.where(below, 2 * mantissa, mantissa) - 1, (n - below).astype(kind)
    z = f / (f + 2)
    series = np.zeros_like(z)
    for term in range(11 if double else 4, 0, -1):
        series = z * z * (series + kind(2 / (2 * term + 1)))
    high, low = ("0x1.62e42feep-1", "0x1.a39ef35793c76p-33") if double else ("0x1.62e4p-1", "0x1.7f7d1cp-20")
    return ((f - z * (f - series)) + n * kind(float.fromhex(low))) + n * kind(float.fromhex(high))


def total(rows):
    return fixed_order(rows, np.add, 0)[:, None]


def mean(rows):
    return total(rows) / rows.dtype.type(rows.shape[1])


def pivot(rows):
    middle = rows.shape[1] // 2
    three = [rows[:, :1], rows[:, middle : middle + 1], rows[:, -1:]]
    return np.clip(0, np.min(three, 0), np.max(three, 0)).astype(rows.dtype) + 0


def centre(rows, scale=1):
    moved = rows * scale - pivot(rows) * scale
    return moved - mean(moved)


class Rows:
    """A tensor as wide rows, and the way back."""

    def __init__(self, input, dims, dtype=None):
        self.dtype = dtype or input.dtype
        self.wide = torch.float64 if self.dtype == torch.float64 else torch.float32
        dims = [dims] if isinstance(dims, int) else dims or range(input.dim())
        self.dims = sorted(each % input.dim() for each in dims) if input.dim() else []
        self.shape, self.kept = input.shape, [each for each in range(input.dim()) if each not in self.dims]
        self.x = self.of(convert(input.detach().cpu(), self.dtype))

    def flat(self, tensor):
        return to_numpy(tensor.to(self.wide)).reshape(-1)

    def of(self, tensor):
        sizes = [math.prod(self.shape[each] for each in group) for group in (self.kept, self.dims)]
        return self.flat(tensor.permute(self.kept + self.dims)).reshape(sizes)

    def whole(self, rows, dtype=None):
        order = self.kept + self.dims
        moved = to_torch(rows, self.dtype).reshape([self.shape[each] for each in order])
        return convert(moved.permute(np.argsort(order).tolist()), dtype or self.dtype)

    def each(self, column, keepdim=False):
        shape = [
            1 if dim in self.dims else n for dim, n in enumerate(self.shape) if keepdim or dim in self.kept
        ]
        return to_torch(column, self.dtype).reshape(shape)

    def exponentials(self):
        m = self.x.max(axis=1, keepdims=True, initial=-np.inf)
        exps = exp(self.x - m)
        return m, exps, total(exps)


# Each returns the result, and a function from its gradient to those of the float arguments.


def softmax(input, dim, dtype=None, logarithm=False):
    rows = Rows(input, dim, dtype)
    m, exps, s = rows.exponentials()
    result = rows.whole((rows.x - m) - log(s) if logarithm else exps * (1 / s))

    def backward(grad):
        y, g = rows.of(result), rows.of(grad)
        return [rows.whole(g - exp(y) * total(g) if logarithm else (g - total(g * y)) * y, input.dtype)]

    return result, backward


def logsumexp(input, dim, keepdim=False):
    rows = Rows(input, dim)
    m, exps, s = rows.exponentials()
    slope = exps * np.where(np.isinf(m), 1, 1 / s)
    result = rows.each(np.where(np.isinf(m), m, m + log(s)), keepdim)
    return result, lambda grad: [rows.whole(slope * rows.flat(grad)[:, None])]


def cross_entropy(input, target, ignore_index=-100, reduction="mean", dtype=None):
    rows, classes = Rows(input, min(input.dim() - 1, 1), dtype), to_numpy(target).reshape(-1, 1).astype(int)
    (m, exps, s), counted = rows.exponentials(), classes != ignore_index
    picked = np.take_along_axis(rows.x, np.where(counted, classes, 0), 1)
    losses = np.where(counted, -((picked - m) - log(s)), 0)
    count = rows.x.dtype.type(counted.sum() if reduction == "mean" else 1)

    def backward(grad):
        slope = exps * (1 / s) - (np.arange(exps.shape[1]) == classes)
        return [rows.whole(np.where(counted, slope * (rows.flat(grad)[:, None] / count), 0), input.dtype)]

    reduced = to_torch(total(losses.reshape(1, -1))[0, 0] / count, rows.dtype)
    return rows.each(losses) if reduction == "none" else reduced, backward


def var(input, dim=None, correction=1, keepdim=False, root=False):
    rows = Rows(input, dim)
    divisor, scale = rows.x.dtype.type(max(rows.x.shape[1] - correction, 0)), 1
    if rows.wide == torch.float32 and rows.x.size:
        squares = total(np.square(centre(rows.x)))
        tiny = (squares < 2.0**-80) & (np.abs(pivot(rows.x)) < 2.0**-10)
        scale = np.where(tiny, 2.0**90, np.where(np.isfinite(squares), 1, 2.0**-90)).astype(f32)
    centred = centre(rows.x, scale)
    variance = total(centred * centred) / divisor

    def backward(grad):
        g = rows.flat(grad)[:, None]
        if not root:
            return [rows.whole(centre(rows.x) * (2 * g / divisor))]
        return [rows.whole(centred * np.where(variance == 0, 0, g / (divisor * np.sqrt(variance))))]

    return rows.each((np.sqrt(variance) if root else variance / scale) / scale, keepdim), backward


def layer_norm(input, normalized_shape, weight=None, bias=None, eps=1e-5, centres=True):
    rows = Rows(input, range(-len(normalized_shape), 0))
    centred = centre(rows.x) if centres else rows.x
    r = 1 / np.sqrt(
        mean(centred * centred) + rows.x.dtype.type(np.finfo(rows.x.dtype).eps if eps is None else eps)
    )
    normal, w = centred * r, 1 if weight is None else rows.flat(weight)

    def backward(grad):
        g = rows.of(grad)
        scaled = g * w
        of_input = rows.whole(
            ((scaled - mean(scaled) if centres else scaled) - normal * mean(scaled * normal)) * r
        )
        sums = [(weight, g * normal), (bias, g)]
        return [of_input] + [
            to_torch(total(terms.T), each.dtype).view(each.shape) for each, terms in sums if each is not None
        ]

    return rows.whole(normal * w if bias is None else normal * w + rows.flat(bias)), backward


def rms_norm(input, normalized_shape, weight=None, eps=None):
    return layer_norm(input, normalized_shape, weight, None, eps, centres=False)


def group_norm(input, groups, weight, bias, eps=1e-5):
    """Of an input (samples, channels, positions). It is a layer norm of each group."""
    samples, channels, positions = input.shape
    results, backwards = [], []
    for part in torch.arange(channels).chunk(groups):
        w, b = (each.cpu()[part, None].expand(-1, positions) for each in (weight, bias))
        x = input.detach().cpu()[:, part]
        results.append(layer_norm(x, x.shape[1:], w, b, eps)[0])
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        backwards.append(
            (part, layer_norm(x, x.shape[1:], w, b, eps)[1], layer_norm(wide, x.shape[1:], eps=eps)[0])
        )

    def backward(grad):
        of_input = torch.cat([each(grad.cpu()[:, part])[0] for part, each, _ in backwards], 1)
        normal = to_numpy(torch.cat([each for _, _, each in backwards], 1))
        g = to_numpy(grad).astype(normal.dtype)
        by_sample = (total(terms.reshape(-1, positions)).reshape(samples, -1) for terms in (g * normal, g))
        return [of_input, *(to_torch(total(each.T)[:, 0], weight.dtype) for each in by_sample)]

    return torch.cat(results, 1), backward


FORMULAS = {
    **{each.__name__: each for each in (softmax, logsumexp, cross_entropy, var, layer_norm, rms_norm)},
    "log_softmax": partial(softmax, logarithm=True),
    "std": partial(var, root=True),
}


def result(op, *args, **kwargs):
    with np.errstate(all="ignore"):
        return FORMULAS[op](*args, **kwargs)[0]


def gradients(op, grad, *args, **kwargs):
    with np.errstate(all="ignore"):
        return FORMULAS[op](*args, **kwargs)[1](grad)


EXPECTED = {op: partial(result, op) for op in FORMULAS}
GRADIENTS = {op: partial(gradients, op) for op in FORMULAS}
