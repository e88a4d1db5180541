"""The arguments that each op had when its lowering or decomposition was written.

Lowerings take their arguments by position, and many ignore the last ones. An argument that a later
torch adds could therefore change an op's meaning unnoticed, so such an op is left to torch.
"""

import re
from typing import Any

# Each entry names some overloads, and then the arguments that they share.
_SCHEMAS = """
_adaptive_avg_pool2d _adaptive_avg_pool3d (self output_size)
_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward hardswish_backward mish_backward
    (grad_output self)
_log_softmax _softmax (self dim half_to_float)
_log_softmax_backward_data _softmax_backward_data (grad_output output dim input_dtype)
_native_batch_norm_legit.no_stats (input weight bias training momentum eps)
_native_batch_norm_legit_functional (input weight bias running_mean running_var training momentum
    eps)
_native_batch_norm_legit_no_training (input weight bias running_mean running_var momentum eps)
_native_multi_head_attention (query key value embed_dim num_head qkv_weight qkv_bias proj_weight
    proj_bias mask need_weights average_attn_weights mask_type)
_safe_softmax cumprod cumsum (self dim dtype)
_scaled_dot_product_flash_attention_for_cpu (query key value dropout_p is_causal attn_mask scale)
_scaled_dot_product_flash_attention_for_cpu_backward (grad_out query key value out logsumexp
    dropout_p is_causal attn_mask scale)
_to_copy (self dtype layout device pin_memory non_blocking memory_format)
_transformer_encoder_layer_fwd (src embed_dim num_heads qkv_weight qkv_bias proj_weight proj_bias
    use_gelu norm_first eps norm_weight_1 norm_bias_1 norm_weight_2 norm_bias_2 ffn_weight_1
    ffn_bias_1 ffn_weight_2 ffn_bias_2 mask mask_type)
_unsafe_index.Tensor index.Tensor (self indices)
_unsafe_index_put index_put (self indices values accumulate)
_unsafe_view view (self size)
_upsample_nearest_exact1d upsample_nearest1d (self output_size scales)
_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec
    upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec (input output_size
    scale_factors)
_upsample_nearest_exact2d upsample_nearest2d (self output_size scales_h scales_w)
_upsample_nearest_exact3d upsample_nearest3d (self output_size scales_d scales_h scales_w)
abs acos acosh alias any asin asinh atan atanh bitwise_not ceil cos cosh detach erf exp exp2 expm1
    floor hardsigmoid hardswish isinf isnan lift_fresh lift_fresh_copy log log10 log1p log2
    logical_not max min mish neg reciprocal relu round rsqrt sigmoid sign silu sin sinh sqrt squeeze
    t tan tanh trunc (self)
add.Scalar add.Tensor rsub.Scalar rsub.Tensor sub.Scalar sub.Tensor (self other alpha)
addcdiv (self tensor1 tensor2 value)
addmm (self mat1 mat2 beta alpha)
addmv (self mat vec beta alpha)
addr (self vec1 vec2 beta alpha)
amax amin any.dim any.dims argmax argmin max.dim min.dim (self dim keepdim)
arange.start_step (start end step dtype layout device pin_memory)
avg_pool2d avg_pool3d (self kernel_size stride padding ceil_mode count_include_pad divisor_override)
avg_pool2d_backward avg_pool3d_backward (grad_output self kernel_size stride padding ceil_mode
    count_include_pad divisor_override)
baddbmm (self batch1 batch2 beta alpha)
bitwise_and.Scalar bitwise_and.Tensor bitwise_or.Scalar bitwise_or.Tensor bitwise_xor.Scalar
    bitwise_xor.Tensor div.Scalar div.Tensor eq.Scalar eq.Tensor floor_divide fmod.Scalar
    fmod.Tensor ge.Scalar ge.Tensor gt.Scalar gt.Tensor le.Scalar le.Tensor logical_and logical_or
    logical_xor lt.Scalar lt.Tensor maximum minimum mul.Scalar mul.Tensor ne.Scalar ne.Tensor
    remainder.Scalar remainder.Tensor true_divide.Scalar true_divide.Tensor (self other)
bmm mm (self mat2)
cat (tensors dim)
clamp clamp.Tensor (self min max)
clamp_max clamp_max.Tensor (self max)
clamp_min clamp_min.Tensor (self min)
clone (self memory_format)
constant_pad_nd (self pad value)
convolution (input weight bias stride padding dilation transposed output_padding groups)
convolution_backward (grad_output input weight bias_sizes stride padding dilation transposed
    output_padding groups output_mask)
copy (self src non_blocking)
div.Scalar_mode div.Tensor_mode (self other rounding_mode)
dot (self tensor)
elu (self alpha scale input_scale)
embedding (weight indices padding_idx scale_grad_by_freq sparse)
empty.memory_format (size dtype layout device pin_memory memory_format)
empty_permuted (size physical_layout dtype layout device pin_memory)
empty_strided (size stride dtype layout device pin_memory)
expand (self size implicit)
fill.Scalar fill.Tensor (self value)
flip permute (self dims)
full (size fill_value dtype layout device pin_memory)
full_like (self fill_value dtype layout device pin_memory memory_format)
gather (self dim index sparse_grad)
gelu (self approximate)
gelu_backward (grad_output self approximate)
hardtanh (self min_val max_val)
index_select select.int (self dim index)
leaky_relu (self negative_slope)
linalg_vector_norm (self ord dim keepdim dtype)
linspace (start end steps dtype layout device pin_memory)
logit (self eps)
max_pool2d_with_indices max_pool3d_with_indices (self kernel_size stride padding dilation ceil_mode)
max_pool2d_with_indices_backward max_pool3d_with_indices_backward (grad_output self kernel_size
    stride padding dilation ceil_mode indices)
mean prod sum (self dtype)
mean.dim prod.dim_int sum.dim_IntList (self dim keepdim dtype)
mv (self vec)
native_batch_norm_backward (grad_out input weight running_mean running_var save_mean save_invstd
    train eps output_mask)
native_dropout (input p train)
native_group_norm (input weight bias N C HxW group eps)
native_layer_norm (input normalized_shape weight bias eps)
native_layer_norm_backward (grad_out input normalized_shape mean rstd weight bias output_mask)
new_empty_strided (self size stride dtype layout device pin_memory)
pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor (self exponent)
prims::convert_element_type (a dtype)
prims::copy_strided (a stride)
prims::fma (a b c)
prims::scalar_tensor (s dtype device)
reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d (self padding)
repeat (self repeats)
scalar_tensor (s dtype layout device pin_memory)
scatter.src scatter_add (self dim index src)
scatter.value (self dim index value)
select_scatter (self src dim index)
sigmoid_backward tanh_backward (grad_output output)
slice.Tensor (self dim start end step)
slice_scatter (self src dim start end step)
softshrink (self lambd)
split.Tensor (self split_size dim)
split_with_sizes (self split_sizes dim)
squeeze.dim squeeze.dims unsqueeze (self dim)
threshold (self threshold value)
threshold_backward (grad_output self threshold)
transpose.int (self dim0 dim1)
upsample_bicubic2d upsample_bilinear2d (self output_size align_corners scales_h scales_w)
upsample_bicubic2d.vec upsample_bilinear2d.vec upsample_linear1d.vec upsample_trilinear3d.vec (input
    output_size align_corners scale_factors)
upsample_linear1d (self output_size align_corners scales)
upsample_trilinear3d (self output_size align_corners scales_d scales_h scales_w)
var.correction var_mean.correction (self dim correction keepdim)
where.self (condition self other)
"""


def qualified(name: str) -> str:
    return name if "::" in name else f"aten::{name}"


ARGUMENTS = {
    qualified(name): arguments.split()
    for names, arguments in re.findall(r"([^()]+)\(([^()]+)\)", _SCHEMAS)
    for name in names.split()
}


def schema_change(op: Any) -> str | None:
    """How this torch's overload differs from the one that opweld knows, if it knows one."""
    if (known := ARGUMENTS.get(op.name())) is None:
        return None
    found = [formal.name for formal in op._schema.arguments]
    if new := [name for name in found if name not in known]:
        return f"this torch gives it the argument {new[0]!r}, which opweld does not know"
    if found != known:
        return f"this torch gives it the arguments ({', '.join(found)}), not ({', '.join(known)})"
    return None
