import torch
from oracle.rows import FORMULAS
from support import FLOATS

from . import draw_input, draw_shape

WEIGHT = 4


def draw(rng, most_elements):
    op, dtype = rng.choice(sorted(FORMULAS)), rng.choice(FLOATS)
    shape = draw_shape(rng, most_elements, False) or [rng.randint(1, 300)]
    rank, wide = len(shape), torch.promote_types(dtype, torch.float32)
    input, dim = draw_input(rng, "sum", dtype, shape, shape[-1]), rng.choice([-1, -1, rng.randrange(rank)])
    result = {"dtype": rng.choice([None, None, wide, rng.choice(FLOATS)])}
    if op.endswith("softmax"):
        return op, [input], {"dim": dim, **result}
    if op == "cross_entropy":
        classes = min(rank - 1, 1)
        target = torch.randint(shape[classes], shape[:classes] + shape[classes + 1 :])
        return (
            op,
            [input, target],
            {
                "ignore_index": rng.choice([-100, 0]),
                "reduction": rng.choice(["none", "sum", "mean"]),
                **result,
            },
        )
    if op.endswith("norm"):
        normalized = shape[-rng.choice([1, 1, rng.randint(1, rank)]) :]
        options = {"normalized_shape": normalized, "eps": rng.choice([1e-5, 0.0])}
        for name in ["weight", "bias"][: 1 + (op == "layer_norm")]:
            if rng.randrange(3):
                options[name] = draw_input(rng, "sum", rng.choice([dtype, wide]), normalized)
        return op, [input], options
    options = {
        "dim": rng.choice([dim, dim, rng.sample(range(rank), rng.randint(1, rank))]),
        "keepdim": rng.random() < 0.5,
    }
    return op, [input], options if op == "logsumexp" else {**options, "correction": rng.choice([1, 0, 2.5])}
