"""The calls of the `cliffs` suite. Sizes are those of real models, or else tiny or lopsided."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SMALLER_ON_THE_CPU = 16
bf16, f64 = torch.bfloat16, torch.float64


class Pass(Enum):
    FORWARD = ""
    BOTH = ", with backward"
    BACKWARD = ", backward alone"
    TO_INPUT = ", with backward to the input alone"


class Inputs(NamedTuple):
    """Makes a call's arguments. A negative size stands for one that is smaller on the CPU."""

    device: torch.device

    def size(self, size: int) -> int:
        return (
            size if size >= 0 else max(1, -size // (SMALLER_ON_THE_CPU if self.device.type == "cpu" else 1))
        )

    def __call__(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn([*map(self.size, shape)], dtype=dtype, device=self.device)

    def narrow(self, *shape: int) -> Tensor:
        """In the dtype that models use on the device."""
        return self(*shape, dtype=bf16 if self.device.type == "cuda" else torch.float32)

    def indices(self, high: int, *shape: int) -> Tensor:
        return torch.randint(self.size(high), [*map(self.size, shape)], device=self.device)

    def module(self, module: nn.Module) -> nn.Module:
        return module.to(self.device)


class Call(NamedTuple):
    name: str
    function: Callable[..., Any]
    make: Callable[[Inputs], Sequence[Any]]
    passes: Sequence[Pass] = (Pass.FORWARD, Pass.BOTH)


_FORWARD, _BACKWARD = [Pass.FORWARD], [Pass.BACKWARD]


def _stepper(kind: Callable[..., torch.optim.Optimizer], **options: Any) -> Callable[[Inputs], Sequence[Any]]:
    def make(t: Inputs) -> Sequence[Any]:
        layers = t.module(nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))))
        for each in layers.parameters():
            each.grad = torch.randn_like(each)
        return layers, kind(layers.parameters(), lr=1e-3, **options)

    return make


def _step(layers: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    optimizer.step()


def _on(*shape: int, dtype: torch.dtype = torch.float32, count: int = 1) -> Callable[[Inputs], Sequence[Any]]:
    return lambda t: [t(*shape, dtype=dtype) for _ in range(count)]


_INDEXING = [
    Call(
        "gather of log-probs, 50257 wide",
        lambda x, tokens: x.gather(1, tokens),
        lambda t: (t(-4096, 50257), t.indices(50257, -4096, 1)),
        [Pass.FORWARD, Pass.BACKWARD],
    ),
    Call(
        "gather of 8 of 64 experts",
        lambda x, top: x.gather(1, top),
        lambda t: (t(-16384, 64), t.indices(64, -16384, 8)),
    ),
    Call(
        "x[rows, tokens]",
        lambda x, rows, tokens: x[rows, tokens],
        lambda t: (t(-2048, 32000), t.indices(-2048, -2048), t.indices(32000, -2048)),
        _BACKWARD,
    ),
    Call("x[mask]", lambda x, mask: x[mask], lambda t: (t(-8192, 1024), t(-8192) > 0), _BACKWARD),
    Call("x[:, index]", lambda x, i: x[:, i], lambda t: (t(-4096, 4096), t.indices(4096, 64)), _BACKWARD),
    Call(
        "index_select of tokens",
        lambda x, i: x.index_select(0, i),
        lambda t: (t.narrow(-8192, 2048), t.indices(-8192, -16384)),
    ),
    Call(
        "index_add_ of 8 rows into a large target",
        lambda x, i, v: x.index_add_(0, i, v),
        lambda t: (t(-1000000, 64), t.indices(-1000000, 8), t(8, 64)),
        _FORWARD,
    ),
    Call(
        "scatter_add_ of 8 values into a large target",
        lambda x, i, v: x.scatter_add_(0, i, v),
        lambda t: (t(-50000000), t.indices(-50000000, 8), t(8)),
        _FORWARD,
    ),
    Call(
        "index_put_, adding 8 values to a large target",
        lambda x, i, v: x.index_put_((i,), v, accumulate=True),
        lambda t: (t(-50000000), t.indices(-50000000, 8), t(8)),
        _FORWARD,
    ),
    Call(
        "index_add of a graph's edges",
        lambda x, i, v: x.index_add(0, i, v),
        lambda t: (t(-100000, 64), t.indices(-100000, -1000000), t(-1000000, 64)),
    ),
    Call(
        "scatter_add into 100 bins",
        lambda x, i, v: x.scatter_add(0, i, v),
        lambda t: (t(100), t.indices(100, -1000000), t(-1000000)),
        _FORWARD,
    ),
    Call(
        "scatter_add_ of token counts",
        lambda x, i, v: x.scatter_add_(0, i, v),
        lambda t: (t(50257), t.indices(50257, -65536), t(-65536)),
        _FORWARD,
    ),
    Call(
        "cache[index] = rows",
        lambda x, i, v: x.__setitem__(i, v),
        lambda t: (t.narrow(-65536, 1024), t.indices(-65536, 256), t.narrow(256, 1024)),
        _FORWARD,
    ),
    Call(
        "x[index] = rows, tiny",
        Tensor.__setitem__,
        lambda t: (t(32, 16), t.indices(32, 4), t(4, 16)),
        _FORWARD,
    ),
    Call(
        "x[mask] = 0, tiny",
        lambda x, mask: x.__setitem__(mask, 0),
        lambda t: (t(32, 16), t(32, 16) > 0),
        _FORWARD,
    ),
    Call(
        "index_copy_ of one token into a cache",
        lambda x, i, v: x.index_copy_(2, i, v),
        lambda t: (t.narrow(4, 8, 1024, 128), t.indices(1024, 1), t.narrow(4, 8, 1, 128)),
        _FORWARD,
    ),
    Call(
        "scatter of sorted logits",
        lambda x, order: x.scatter(1, order, x),
        lambda t: (t(-64, 50257), t(-64, 50257).argsort(1)),
        _FORWARD,
    ),
    Call(
        "embedding of 256000 rows",
        lambda weight, tokens: F.embedding(tokens, weight),
        lambda t: (t.narrow(-256000, 2048), t.indices(-256000, -4096)),
        _BACKWARD,
    ),
    Call(
        "embedding, tiny", lambda w, tokens: F.embedding(tokens, w), lambda t: (t(100, 16), t.indices(100, 8))
    ),
]

_PRODUCTS = [
    Call("dot of 50 million", torch.dot, _on(-50000000, count=2), _FORWARD),
    Call("dot, tiny", torch.dot, _on(16, count=2)),
    Call("mv", torch.mv, lambda t: (t(-16384, 4096), t(4096))),
    Call("mm, float64", torch.mm, lambda t: (t(-4096, 2048, dtype=f64), t(2048, 2048, dtype=f64))),
    Call("mm, tiny", torch.mm, _on(8, 8, count=2)),
    Call("mm with a long shared dim", lambda a, b: a.T @ b, _on(-1000000, 16, count=2), _FORWARD),
    Call("bmm of 3x3 matrices", torch.bmm, _on(-200000, 3, 3, count=2)),
    Call(
        "baddbmm of scores",
        lambda bias, q, k: torch.baddbmm(bias, q, k.mT, beta=1, alpha=0.125),
        lambda t: (t.narrow(-64, 1, 512), t.narrow(-64, 512, 64), t.narrow(-64, 512, 64)),
    ),
    Call(
        "linear",
        F.linear,
        lambda t: (t.narrow(-4096, 2048), t.narrow(2048, 2048), t.narrow(2048)),
        [Pass.FORWARD, Pass.BOTH, Pass.TO_INPUT],
    ),
    Call("linear of one token", F.linear, lambda t: (t.narrow(1, 2048), t.narrow(2048, 2048)), _FORWARD),
    Call("linear to one value", F.linear, lambda t: (t(-65536, 768), t(1, 768), t(1))),
    Call("linear, tiny", F.linear, lambda t: (t(4, 16), t(16, 16), t(16))),
    Call(
        "causal attention",
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        lambda t: [t.narrow(-16, 12, 512, 64) for _ in range(3)],
    ),
    Call(
        "attention with dropout",
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.1),
        lambda t: [t.narrow(-16, 12, 512, 64) for _ in range(3)],
    ),
]

_ROWS = [
    Call("cross_entropy", F.cross_entropy, lambda t: (t(-2048, 50257), t.indices(50257, -2048))),
    Call("cross_entropy, tiny", F.cross_entropy, lambda t: (t(32, 10), t.indices(10, 32))),
    Call(
        "cross_entropy, float64",
        F.cross_entropy,
        lambda t: (t(-4096, 8192, dtype=f64), t.indices(8192, -4096)),
    ),
    Call(
        "cross_entropy with label smoothing",
        lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1),
        lambda t: (t(-4096, 1000), t.indices(1000, -4096)),
    ),
    Call(
        "cross_entropy of images, 21 classes",
        F.cross_entropy,
        lambda t: (t(-16, 21, 128, 128), t.indices(21, -16, 128, 128)),
    ),
    Call("softmax, float64", lambda x: x.softmax(1), _on(-8192, 2048, dtype=f64)),
    Call("softmax over rows of 2", lambda x: x.softmax(1), _on(-4000000, 2)),
    Call("log_softmax over dim 0", lambda x: x.log_softmax(0), _on(1000, -16384)),
    Call("cumsum over rows of 3", lambda x: x.cumsum(1), _on(-4000000, 3)),
    Call("cumsum of probabilities", lambda x: x.cumsum(1), _on(-64, 50257), _FORWARD),
    Call("logsumexp", lambda x: x.logsumexp(1), _on(-8192, 1024)),
    Call(
        "layer_norm",
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        lambda t: (t.narrow(-16384, 768), t.narrow(768), t.narrow(768)),
    ),
    Call("rms_norm, tiny", lambda x, w: F.rms_norm(x, w.shape, w), lambda t: (t(1, 64), t(64))),
    Call(
        "group_norm",
        lambda x, weight, bias: F.group_norm(x, 32, weight, bias),
        lambda t: (t(-32, 320, 32, 32), t(320), t(320)),
    ),
    Call("std of everything", torch.std, _on(-16000000)),
    Call("var over dim 0", lambda x: x.var(0), _on(-65536, 256)),
    Call("mean, tiny", torch.mean, _on(10)),
    Call("sum over dim 0", lambda x: x.sum(0), _on(-65536, 768)),
    Call("normalize", F.normalize, _on(-65536, 384)),
    Call("mse_loss", F.mse_loss, _on(-4000000, count=2)),
    Call("mse_loss, tiny", F.mse_loss, _on(32, count=2)),
    Call("topk of logits", lambda x: x.topk(50).values, _on(-64, 50257), _FORWARD),
    Call("median", lambda x: x.median(1).values, _on(-4096, 513), _FORWARD),
]

_ELEMENTWISE = [
    Call("sigmoid, tiny", torch.sigmoid, _on(10)),
    Call("sigmoid of 1000", torch.sigmoid, _on(1000), _FORWARD),
    Call("add_ with alpha", lambda a, b: a.add_(b, alpha=0.1), _on(100000, count=2), _FORWARD),
    Call("add_ with alpha, tiny", lambda a, b: a.add_(b, alpha=0.1), _on(10, count=2), _FORWARD),
    Call("silu, transposed", lambda x: F.silu(x.T), _on(-8192, 1000)),
    Call("gelu", F.gelu, lambda t: [t.narrow(-8192, 3072)]),
    Call("arange", lambda x: torch.arange(0, 100, 0.1, device=x.device), _on(1), _FORWARD),
]

_PROGRAMS = [
    Call("GRU cell", lambda x, cell: cell(x), lambda t: (t(32, 128), t.module(nn.GRUCell(128, 128)))),
    Call(
        "transformer layer",
        lambda x, layer: layer(x),
        lambda t: (t(-32, 128, 256), t.module(nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True))),
    ),
    Call("SGD step", _step, _stepper(torch.optim.SGD, momentum=0.9), _FORWARD),
    Call("AdamW step", _step, _stepper(torch.optim.AdamW), _FORWARD),
    Call("fused AdamW step", _step, _stepper(torch.optim.AdamW, fused=True), _FORWARD),
    Call(
        "clip_grad_norm_",
        lambda layers, _: nn.utils.clip_grad_norm_(layers.parameters(), 1.0),
        _stepper(torch.optim.SGD),
        _FORWARD,
    ),
]

CALLS = [*_INDEXING, *_PRODUCTS, *_ROWS, *_ELEMENTWISE, *_PROGRAMS]
