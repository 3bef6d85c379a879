"""What `invariant` says of each operator. One that is named nowhere here is not vouched for.

A name stands for all its overloads, and for its in-place and `_foreach` forms. Calls without floats are
always vouched for.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

import torch

from torch_reduce_ops._core.torch_private.lookup import OpOverload

from .covers import covers_by_operator
from .covers.cover import Level
from .sums import SUM_OPERATORS, vouches_for_sum


class Verdict(Enum):
    VOUCHED = auto()
    COVERED = auto()  # For the calls that its cover takes.
    COVERED_WHEN_TRACED = auto()  # In eager code it only calls an operator that is covered.
    REPLACED = auto()  # torch reaches it only from a covered operator. A direct call is not vouched for.
    NOT_VOUCHED = auto()


# Views have no order either, nor has what torch tags as pointwise. Some of these keep their bits only with
# the help of a cover: see covers/elementwise.py, covers/selections.py and covers/writes.py.
_NO_ORDER = """
    _add_relu _aminmax _amp_foreach_non_finite_check_and_unscale _amp_update_scale _assert_async
    _assert_tensor_metadata _chunk_cat _coalesced _copy_from _copy_from_and_resize _cummax_helper
    _cummin_helper _dimI _dimV _efficientzerotensor _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
    _functional_assert_async _fused_adagrad _fused_adam _fused_adamw _fused_sdp_choice _fused_sgd
    _has_same_storage_numel _lazy_clone _linalg_check_errors _local_scalar_dense _masked_scale
    _nested_tensor_from_tensor_list _nested_tensor_size _nested_tensor_storage_offsets _nested_tensor_strides
    _new_zeros_with_same_feature_meta _nnz _pack_padded_sequence _pin_memory _prelu_kernel
    _prelu_kernel_backward _reshape_copy _resize_output _stack _thnn_fused_gru_cell _thnn_fused_lstm_cell
    _to_copy _unique _unique2 _unsafe_index _unsafe_masked_index _unsafe_view _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d adaptive_max_pool2d adaptive_max_pool3d all allclose
    amax amin aminmax any arange argmax argmin as_strided_scatter binary_cross_entropy_backward block_diag
    bucketize cat channel_shuffle complex constant_pad_nd copy count_nonzero cummax cummin dense_dim detach
    diag_embed diagonal_backward diagonal_scatter elu_backward embedding empty empty_like empty_permuted
    empty_strided eye fake_quantize_per_channel_affine_cachemask fake_quantize_per_tensor_affine_cachemask
    fill flip floor_divide full full_like gather glu_backward_jvp glu_jvp hardshrink hardshrink_backward
    hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward histc im2col
    index index_copy index_fill index_select is_coalesced is_pinned is_same_size is_set_to isin kthvalue
    leaky_relu leaky_relu_backward lift linspace log_sigmoid_backward log_sigmoid_forward logspace masked_fill
    masked_scatter masked_scatter_backward masked_select max max_pool2d_with_indices max_pool3d_with_indices
    median min mish_backward mode mse_loss_backward nanmedian new_empty new_empty_strided new_full new_ones
    new_zeros nll_loss2d_backward nll_loss_backward nonzero nonzero_static ones ones_like pixel_shuffle
    pixel_unshuffle record_stream reflection_pad1d reflection_pad2d reflection_pad3d repeat repeat_interleave
    replication_pad1d replication_pad2d replication_pad3d resize resize_as roll rot90
    rrelu_with_noise_backward scalar_tensor scatter searchsorted select_backward select_scatter set
    shallow_copy_data slice_backward slice_scatter soft_margin_loss_backward softplus_backward softshrink
    softshrink_backward sort sparse_dim sparse_mask stack take threshold to_padded_tensor topk tril
    tril_indices triu triu_indices unique_consecutive unique_dim unique_dim_consecutive unsafe_split
    unsafe_split_with_sizes upsample_nearest1d upsample_nearest2d upsample_nearest3d zero zeros zeros_like
"""

# Which numbers an element draws depends on its place in the batch, as it should.
_RANDOM = """
    _dirichlet_grad _fused_dropout _sample_dirichlet _standard_gamma _standard_gamma_grad bernoulli binomial
    cauchy exponential geometric log_normal multinomial native_dropout normal normal_functional poisson rand
    rand_like randint randint_like randn randn_like random randperm rrelu_with_noise
    rrelu_with_noise_functional uniform
"""

# Their kernels leave all summing to operators that are covered, or watched.
_THROUGH_OTHERS = """
    _euclidean_dist _index_put_impl _thnn_fused_gru_cell_backward _thnn_fused_lstm_cell_backward_impl
    _trilinear binary_cross_entropy binary_cross_entropy_with_logits dist huber_loss mse_loss norm renorm
    smooth_l1_loss soft_margin_loss
"""

_REPLACED = """
    _fused_rms_norm _fused_rms_norm_backward _native_multi_head_attention _nested_tensor_from_mask
    _nested_tensor_from_mask_left_aligned _scaled_dot_product_cudnn_attention
    _scaled_dot_product_cudnn_attention_backward _scaled_dot_product_efficient_attention
    _scaled_dot_product_efficient_attention_backward _scaled_dot_product_flash_attention
    _scaled_dot_product_flash_attention_backward _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward _transformer_encoder_layer_fwd native_group_norm
    native_group_norm_backward native_layer_norm_backward
"""

# Of other namespaces: those that only move data, and the collectives that sum.
_MOVING_NAMESPACES = (
    "_dtensor",
    "export",
    "fsdp",
    "inductor_prims",
    "prims",
    "profiler",
    "rngprims",
    "streams",
)
_DSL_KERNELS = "_native"  # torch chooses these for some calls of aten's operators, by their shapes.
COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional")
_MOVING = ("inductor::_reinterpret_tensor", "inductor::accumulate_grad_", "inductor::resize_storage_bytes_")

_VOUCHED = frozenset((_NO_ORDER + _RANDOM + _THROUGH_OTHERS).split())
_TAGS = {torch.Tag.pointwise, torch.Tag.view_copy, torch.Tag.inplace_view}


def _is_pointwise(name: str) -> bool:
    """torch tags only some forms of an operator."""
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(_TAGS & set(getattr(packet, each).tags) for each in packet.overloads())


def verdict_on(operator: OpOverload) -> Verdict:
    namespace, full_name = operator.namespace, operator.name().partition(".")[0]
    if namespace != "aten":
        if namespace == _DSL_KERNELS:
            return Verdict.REPLACED
        moves = namespace in _MOVING_NAMESPACES or full_name in _MOVING or operator.is_view
        moves |= namespace in COLLECTIVES and "reduce" not in full_name
        return Verdict.VOUCHED if moves or namespace.partition("_")[0] == "redux" else Verdict.NOT_VOUCHED
    name = full_name.removeprefix("aten::").removeprefix("_foreach_")
    name = name if name.endswith("__") else name.removesuffix("_")
    cover = covers_by_operator().get(operator)
    if cover and cover.run and cover.level not in (Level.CPU, Level.EAGER):
        return Verdict.COVERED_WHEN_TRACED if cover.level is Level.TRACED else Verdict.COVERED
    if operator in SUM_OPERATORS:
        return Verdict.COVERED
    if name in _VOUCHED or operator.is_view or _TAGS & set(operator.tags) or _is_pointwise(name):
        return Verdict.VOUCHED
    return Verdict.REPLACED if name in _REPLACED.split() else Verdict.NOT_VOUCHED


def is_covered_call(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    cover = covers_by_operator().get(operator)
    return cover.takes(args, kwargs) if cover else vouches_for_sum(operator, args, kwargs)
