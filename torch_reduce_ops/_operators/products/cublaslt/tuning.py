"""What decides between cuBLASLt and our own kernels. It changes the speed, and never a bit of a result."""

from torch_reduce_ops._backends.gpu import device_info
from torch_reduce_ops._core.geometry import ceil_div

from ..problem import Arithmetic, Product

# For each depth that cuBLASLt is asked about, only its first few suggestions are considered.
SUGGESTIONS_AT_A_DEPTH = 3
# This many algorithms are checked for a product. Any later one is likely to be slower than our own kernel.
MOST_CANDIDATES = {Arithmetic.HALF: 4, Arithmetic.TF32: 6, Arithmetic.FLOAT32: 1, Arithmetic.FLOAT64: 3}

# Our own kernels are faster while the result has at most one tile of this height and width for each
# multiprocessor. They have smaller tiles than cuBLASLt, and start before the previous kernel has ended.
_TILES_FOR_OUR_KERNELS = {Arithmetic.HALF: (64, 16), Arithmetic.TF32: (64, 16), Arithmetic.FLOAT32: (96, 64)}
# cuBLASLt must add a row of -0.0 to a float32 result (launch.py). Below this depth, ours is then faster.
_SHALLOWEST_FLOAT32_DEPTH = 512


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
