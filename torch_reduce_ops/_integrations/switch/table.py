"""Classifies every operator by whether its bits, under `invariant`, can depend on the batch.

The lists below name operators that are known to be safe. A name stands for all its overloads, and for its
in-place and `_foreach` forms. An operator that is in no list and has no cover is unsupported, and watch.py
reports its calls, except those without floats.

A *cover* stands in for one of torch's operators under `invariant`, to make its bits reproducible
(`_runtime/covers.py`). It *accepts* the calls that it can do that for.
"""

from __future__ import annotations

from enum import Enum, auto
from functools import cache

import torch

from torch_reduce_ops._core.torch_private.lookup import OpOverload
from torch_reduce_ops._core.torch_private.operators import base_name
from torch_reduce_ops._runtime.covers import EAGER_ONLY, TRACED_ONLY, Cover

from .covers import COVERS_OUTSIDE_ATEN, implied_writing_forms, planes, registered_covers


class Status(Enum):
    INVARIANT = auto()  # Every call is safe.
    COVERED = auto()  # The calls that its cover accepts are safe.
    COVERED_WHEN_TRACED = auto()  # It has a cover for compilers. Eager calls reach a covered operator.
    BYPASSED = auto()  # A direct call is unsafe, but torch reaches it only from a covered operator.
    UNSUPPORTED = auto()


# These operators sum nothing, so no order can matter. Views and the operators that torch tags as pointwise
# count too, without being listed. Some of them still need a cover to keep their bits: see covers/ here, and
# `_operators/groups/covers/overwriting.py`.
_ORDER_FREE = """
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
    fill flip floor_divide fractional_max_pool2d fractional_max_pool3d full full_like gather glu_backward_jvp
    glu_jvp hardshrink hardshrink_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward
    hardtanh hardtanh_backward histc im2col index index_copy index_fill index_select is_coalesced is_pinned
    is_same_size is_set_to isin kthvalue leaky_relu leaky_relu_backward lift linspace log_sigmoid_backward
    log_sigmoid_forward logspace masked_fill masked_scatter masked_scatter_backward masked_select max
    max_pool2d_with_indices max_pool3d_with_indices median min mish_backward mode mse_loss_backward nanmedian
    native_channel_shuffle new_empty new_empty_strided new_full new_ones new_zeros nll_loss2d_backward
    nll_loss_backward nonzero nonzero_static ones ones_like pixel_shuffle pixel_unshuffle polar record_stream
    reflection_pad1d reflection_pad2d reflection_pad3d repeat repeat_interleave replication_pad1d
    replication_pad2d replication_pad3d resize resize_as roll rot90 rrelu_with_noise_backward scalar_tensor
    scatter searchsorted select_backward select_scatter set shallow_copy_data slice_backward slice_scatter
    soft_margin_loss_backward softplus_backward softshrink softshrink_backward sort sparse_dim sparse_mask
    stack take threshold to_padded_tensor topk tril tril_indices triu triu_indices unique_consecutive
    unique_dim unique_dim_consecutive unsafe_split unsafe_split_with_sizes upsample_nearest1d
    upsample_nearest2d upsample_nearest3d zero zeros zeros_like
"""

# Which numbers an element draws depends on its position in the batch, as it should.
_RANDOM = """
    _dirichlet_grad _fused_dropout _sample_dirichlet _standard_gamma _standard_gamma_grad bernoulli binomial
    cauchy exponential geometric log_normal multinomial native_dropout normal normal_functional poisson rand
    rand_like randint randint_like randn randn_like random randperm rrelu_with_noise
    rrelu_with_noise_functional uniform
"""

# Their kernels leave all summing to operators that are covered, or watched.
_SUMMING_THROUGH_OTHERS = """
    _euclidean_dist _index_put_impl _thnn_fused_gru_cell_backward _thnn_fused_lstm_cell_backward_impl
    _trilinear affine_grid_generator binary_cross_entropy binary_cross_entropy_with_logits dist huber_loss
    mse_loss norm renorm smooth_l1_loss soft_margin_loss
"""
_SUMMING_THROUGH_OTHERS_OUTSIDE_ATEN = ("transformers::grouped_mm_fallback",)

# These add or multiply in an order that no other sample affects, as they are or with a cover in covers/.
_IN_A_FIXED_ORDER = """
    cumprod grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward
"""

# The covers of attention and the norms, causal_bias.py and transformer_layers.py keep torch from these.
_BYPASSED = """
    _cudnn_attention_backward _cudnn_attention_forward _efficient_attention_backward
    _efficient_attention_forward _flash_attention_backward _flash_attention_forward
    _flash_attention_forward_no_dropout_inplace _fused_rms_norm _fused_rms_norm_backward
    _native_multi_head_attention _nested_tensor_from_mask _nested_tensor_from_mask_left_aligned
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    _transformer_encoder_layer_fwd _weight_norm_interface _weight_norm_interface_backward native_group_norm
    native_group_norm_backward native_layer_norm_backward
"""
_BYPASSED_OUTSIDE_ATEN = ("torch_attn::_varlen_attn_backward",)

# Outside `aten`, these namespaces and these single operators only move data.
_MOVING_NAMESPACES = "_dtensor export fsdp inductor_prims prims profiler rngprims streams"
_MOVING_OPERATORS = "inductor::_reinterpret_tensor inductor::accumulate_grad_ inductor::resize_storage_bytes_"
# So do the collectives, except those with "reduce" in their names.
COLLECTIVE_NAMESPACES = "c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional"
# torch sends some calls of aten's operators to the kernels in this namespace, depending on their shapes.
_DSL_NAMESPACE = "_native"

_INVARIANT_NAMES = {
    *(_ORDER_FREE + _RANDOM + _SUMMING_THROUGH_OTHERS + _IN_A_FIXED_ORDER).split(),
    *planes.SAFE_OPERATORS,
}
_ORDER_FREE_TAGS = {torch.Tag.pointwise, torch.Tag.view_copy, torch.Tag.inplace_view}


@cache
def _computing_covers_in_aten() -> dict[OpOverload, Cover]:
    return {
        form: cover
        for cover, operator in registered_covers(in_override=False)
        if cover.compute and cover.level is not EAGER_ONLY
        for form in (operator, *implied_writing_forms(cover, operator))
    }


def computing_cover(operator: OpOverload) -> Cover | None:
    """Returns the operator's cover, if it has one whose `accepts` tells whether a call is safe."""
    return _computing_covers_in_aten().get(operator) or COVERS_OUTSIDE_ATEN.get(operator.name())


def _is_tagged_order_free(operator: OpOverload, name: str) -> bool:
    """Whether the operator has such a tag, or any overload of `aten.<name>`. torch tags only some forms."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = [] if packet is None else [getattr(packet, overload) for overload in packet.overloads()]
    return any(_ORDER_FREE_TAGS.intersection(form.tags) for form in (operator, *overloads))


def _status_outside_aten(operator: OpOverload) -> Status:
    namespace, name = operator.namespace, base_name(operator)
    if namespace == _DSL_NAMESPACE or name in _BYPASSED_OUTSIDE_ATEN:
        return Status.BYPASSED
    is_ours = namespace.partition("_")[0] == "redux"
    only_moves_data = (
        operator.is_view
        or namespace in _MOVING_NAMESPACES.split()
        or name in _MOVING_OPERATORS.split()
        or (namespace in COLLECTIVE_NAMESPACES and "reduce" not in name)
    )
    is_safe = is_ours or only_moves_data or name in _SUMMING_THROUGH_OTHERS_OUTSIDE_ATEN
    return Status.INVARIANT if is_safe else Status.UNSUPPORTED


def status_of(operator: OpOverload) -> Status:
    """Returns how far the calls of this overload are safe under `invariant`."""
    if cover := computing_cover(operator):
        return Status.COVERED_WHEN_TRACED if cover.level is TRACED_ONLY else Status.COVERED
    if operator.namespace != "aten":
        return _status_outside_aten(operator)
    name = base_name(operator).removeprefix("aten::").removeprefix("_foreach_")
    name = name if name.endswith("__") else name.removesuffix("_")  # `add_` is `add`, but `__and__` stays.
    if name in _INVARIANT_NAMES or operator.is_view or _is_tagged_order_free(operator, name):
        return Status.INVARIANT
    return Status.BYPASSED if name in _BYPASSED.split() else Status.UNSUPPORTED
