"""Transformer Engine's modules in plain torch. Their gradients are right only without TP.

They stand in below Megatron's own wrappers, so layer specs, module names, TP splits and checkpoint keys are all
Megatron's. Taken on trust from Transformer Engine: the parameter names inside a module,
their order, and that each module has an `_extra_state`.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F


class Module(torch.nn.Module):
    fp8 = fp8_calibration = False

    def __init__(self):
        super().__init__()
        self.fp8_meta = {"fp8_checkpoint": False}

    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state):
        pass

    def init_fp8_metadata(self, **_):
        pass

    def add_parameter(self, name, shape, dtype, split_axis=None):
        parameter = torch.nn.Parameter(torch.zeros(shape, dtype=dtype))
        if split_axis is not None:
            parameter.tensor_model_parallel, parameter.partition_dim, parameter.partition_stride = True, split_axis, 1
        self.register_parameter(name, parameter)


def normalise(x, weight, bias, eps, zero_centered_gamma):
    """A layer norm if there is a bias, and an RMS norm if not."""
    gain = weight + 1 if zero_centered_gamma else weight
    if bias is None:
        return F.rms_norm(x, gain.shape, gain, eps)
    return F.layer_norm(x, gain.shape, gain, bias, eps)


class BatchedLinear(Module):
    """A linear for each group of the input's last axis but one."""

    save_original_input = False

    def __init__(self, batch_size, in_features, out_features, dtype=None, **_):
        super().__init__()
        self.batch_size, self.in_features = batch_size, in_features
        self.add_parameter("weight", (batch_size, out_features, in_features), dtype)

    def forward(self, x):
        return torch.einsum("...gi,goi->...go", x, self.weight.view(self.batch_size, -1, self.in_features))


class RMSNorm(Module):
    def __init__(self, normalized_shape, eps=1e-5, zero_centered_gamma=False, params_dtype=None, **_):
        super().__init__()
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.add_parameter("weight", normalized_shape, params_dtype)

    def forward(self, x):
        return normalise(x, self.weight, None, self.eps, self.zero_centered_gamma)


class LayerNorm(Module):
    def __init__(self, normalized_shape, eps=1e-5, zero_centered_gamma=False, params_dtype=None, **_):
        super().__init__()
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        self.add_parameter("weight", normalized_shape, params_dtype)
        self.add_parameter("bias", normalized_shape, params_dtype)

    def forward(self, x):
        return normalise(x, self.weight, self.bias, self.eps, self.zero_centered_gamma)


class Projection(Module):
    """What the three kinds of linear share. It has a weight and a bias for each of `suffixes`."""

    def __init__(self, suffixes, in_features, out_features, bias, return_bias, parallel_mode, params_dtype, **options):
        super().__init__()
        self.tp_group, self.tp_size = options.get("tp_group"), options.get("tp_size", 1)
        self.parallel_mode, self.use_bias, self.return_bias = parallel_mode, bias, return_bias
        self.sequence_parallel = options.get("sequence_parallel", False) and self.tp_size > 1
        self.in_features = in_features // self.tp_size if parallel_mode == "row" else in_features
        self.out_features = out_features // self.tp_size if parallel_mode == "column" else out_features
        weight_axis, bias_axis = {"column": (0, 0), "row": (1, None)}.get(parallel_mode, (None, None))
        for suffix in suffixes:
            self.add_parameter(f"weight{suffix}", (self.out_features, self.in_features), params_dtype, weight_axis)
            if bias:
                self.add_parameter(f"bias{suffix}", self.out_features, params_dtype, bias_axis)
            else:
                setattr(self, f"bias{suffix}", torch.empty(0, dtype=params_dtype))

    def project(self, x):
        if self.parallel_mode == "column" and self.sequence_parallel:
            parts = [x.new_empty(x.shape) for _ in range(self.tp_size)]
            dist.all_gather(parts, x.contiguous(), group=self.tp_group)
            x = torch.cat(parts)
        out = F.linear(x, self.weight)
        if self.parallel_mode == "row" and self.tp_size > 1:
            dist.all_reduce(out, group=self.tp_group)
            if self.sequence_parallel:
                out = out.chunk(self.tp_size)[self.tp_group.rank()].clone()
        if self.return_bias:
            return out, self.bias
        return out + self.bias if self.use_bias else out


class Linear(Projection):
    def __init__(self, **options):
        super().__init__([""], **options)

    def forward(self, x, **_):
        return self.project(x)


class LayerNormLinear(Projection):
    def __init__(self, eps, normalization, zero_centered_gamma, **options):
        super().__init__([""], **options)
        self.eps, self.normalization, self.zero_centered_gamma = eps, normalization, zero_centered_gamma
        self.add_parameter("layer_norm_weight", options["in_features"], options["params_dtype"])
        if normalization == "LayerNorm":
            self.add_parameter("layer_norm_bias", options["in_features"], options["params_dtype"])
        else:
            self.layer_norm_bias = None
        for name in "weight", "bias":  # Transformer Engine creates the norm's parameters first
            if name in self._parameters:
                self._parameters[name] = self._parameters.pop(name)

    def forward(self, x, **_):
        x = normalise(x, self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma)
        return self.project(x)


class GroupedLinear(Projection):
    def __init__(self, num_gemms, **options):
        super().__init__(range(num_gemms), **options)
        self.num_gemms = num_gemms

    def forward(self, x, m_splits, **_):
        """`m_splits` gives each expert's number of tokens."""
        weights = [getattr(self, f"weight{n}") for n in range(self.num_gemms)]
        biases = [getattr(self, f"bias{n}") for n in range(self.num_gemms)]
        tokens = x.split([int(count) for count in m_splits])
        outs = [F.linear(part, weight) for part, weight in zip(tokens, weights, strict=True)]
        if self.return_bias:
            return torch.cat(outs), biases
        if self.use_bias:
            outs = [out + bias for out, bias in zip(outs, biases, strict=True)]
        return torch.cat(outs)


class DotProductAttention(Module):
    """Causal attention on [sequence, batch, head, width], perhaps within a window, and with a sink for each head."""

    def __init__(
        self, num_attention_heads, tp_size=1, softmax_scale=None, window_size=None, softmax_type="vanilla", **_
    ):
        super().__init__()
        assert softmax_type in ("vanilla", "learnable"), f"{softmax_type} softmax has no stand-in"
        self.softmax_scale, self.window_size, self.cp_group = softmax_scale, window_size, None
        self.softmax_type = softmax_type
        if softmax_type == "learnable":
            self.add_parameter(
                "softmax_offset", num_attention_heads // tp_size, torch.float32
            )  # Megatron marks it as split

    def set_context_parallel_group(self, *_):
        """Megatron inspects this when it is imported."""

    def forward(self, query, key, value, attention_mask=None, attn_mask_type="causal", **options):
        if query.ndim == 3:  # the images of a vision tower, end to end, each of which sees all of itself
            assert attn_mask_type == "padding", f"a {attn_mask_type} mask has no stand-in"
            image = torch.bucketize(torch.arange(len(query)), options["cu_seqlens_q"], right=True)
            heads_first = (tensor.transpose(0, 1) for tensor in (query, key, value))
            out = F.scaled_dot_product_attention(*heads_first, image[:, None] == image, scale=self.softmax_scale)
            return out.transpose(0, 1).flatten(1)
        if attn_mask_type in ("no_mask", "arbitrary"):  # the model says what each token sees, as a bias or a mask
            assert not self.window_size or self.window_size[0] < 0, "a window beside these has no stand-in"
            seen = options["core_attention_bias"] if attn_mask_type == "no_mask" else ~attention_mask
            heads_first = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
            out = F.scaled_dot_product_attention(*heads_first, seen, scale=self.softmax_scale, enable_gqa=True)
            return out.permute(2, 0, 1, 3).flatten(2)
        assert attn_mask_type == "causal", f"a {attn_mask_type} mask has no stand-in"
        visible = torch.ones(len(query), len(key), dtype=torch.bool).tril()
        if self.window_size and self.window_size[0] >= 0:  # it counts the tokens before the current one
            visible = visible.triu(-self.window_size[0])
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        if self.softmax_type == "learnable":  # a sink is one more token, with a value of 0 and a score of its own
            key, value = (F.pad(tensor, (0, 0, 0, 1)) for tensor in (key, value))
            hidden = torch.where(visible, 0.0, -torch.inf).expand(query.shape[1], -1, -1)
            sinks = self.softmax_offset[:, None, None].expand(-1, len(visible), 1)
            visible = torch.cat([hidden, sinks], -1).to(query.dtype)
        out = F.scaled_dot_product_attention(query, key, value, visible, scale=self.softmax_scale, enable_gqa=True)
        return out.permute(2, 0, 1, 3).flatten(2)
