"""What decides between cuBLASLt and our own kernels. It changes the speed, and never a bit of a result."""

from torch_reduce_ops._backends.gpu import device_info
from torch_reduce_ops._core.geometry import ceil_div

from ..problem import Arithmetic, Product

# cuBLASLt's later suggestions, and our later candidates, are likely to be slower than our own kernel.
SUGGESTIONS_AT_A_DEPTH = 3
MOST_CANDIDATES = {Arithmetic.HALF: 4, Arithmetic.TF32: 6, Arithmetic.FLOAT32: 1, Arithmetic.FLOAT64: 3}

# Our own kernels are faster while tiles of this height and width are few enough to run all at once. They have
# smaller tiles, and start before the previous kernel has ended. In float64 that is not enough.
_TILES_FOR_OUR_KERNELS = {Arithmetic.HALF: (64, 16), Arithmetic.TF32: (64, 16), Arithmetic.FLOAT32: (96, 64)}
_SHALLOWEST_FLOAT32_DEPTH = 512  # Below this, adding a third operand costs cuBLASLt more than it gains.


def is_likely_faster(product: Product) -> bool:
    """Returns whether the selector should try cuBLASLt before our own kernels."""
    if product.arithmetic is Arithmetic.FLOAT64:
        return True
    if product.arithmetic is Arithmetic.FLOAT32 and product.depth < _SHALLOWEST_FLOAT32_DEPTH:
        return False
    height, width = _TILES_FOR_OUR_KERNELS[product.arithmetic]
    short, long = sorted((product.rows, product.columns))
    is_batch_of_small_matrices = product.matrix_count > 1 and short < height
    tiles = product.matrix_count * ceil_div(long, height) * ceil_div(short, width)
    return tiles > device_info(product.device).multiprocessors and not is_batch_of_small_matrices
