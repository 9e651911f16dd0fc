"""Plain torch for the GPU kernels of DeltaNet and Mamba that Megatron has no fallback for. None knows a layout."""

import importlib
import sys
from unittest import mock

import torch
import torch.nn.functional as F


def causal_conv1d(x, weight, bias=None, activation=None, **_):
    """That of flash-linear-attention: x is [batch, sequence, channel], and weight is [channel, tap]."""
    assert activation in ("silu", "swish")
    padded = F.pad(x.mT, (weight.shape[-1] - 1, 0))
    return F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(weight))).mT, None


def mamba_scan(x, dt, A, B, C, chunk_size, D, z, dt_bias, dt_softplus, **_):
    """That of mamba-ssm. x is [batch, sequence, head, width]; B and C are [batch, sequence, group, state]."""
    assert z is None and dt_softplus
    dt = F.softplus(dt + dt_bias)[..., None]
    B, C = (part.repeat_interleave(x.shape[2] // part.shape[2], 2)[..., None, :] for part in (B, C))
    state, outputs = 0, []
    for t in range(x.shape[1]):
        state = state * (dt[:, t] * A[:, None]).exp()[..., None] + (dt[:, t] * x[:, t])[..., None] * B[:, t]
        outputs.append((state * C[:, t]).sum(-1))
    return (torch.stack(outputs, 1) + x * D[:, None]).to(x.dtype)


class GatedRMSNorm(torch.nn.Module):
    """That of mamba-ssm: it gates first, and then normalises each group."""

    def __init__(self, width, eps, group_size, norm_before_gate, device=None, dtype=None):
        super().__init__()
        assert not norm_before_gate
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.ones(width, dtype=dtype))

    def forward(self, x, z):
        groups = (x * F.silu(z)).unflatten(-1, (-1, self.group_size))
        return F.rms_norm(groups, (self.group_size,), eps=self.eps).flatten(-2) * self.weight


def import_mamba():
    """mamba-ssm is there only while Megatron imports it, or transformers would compute with it too."""
    names = "mamba_ssm.ops.triton.layernorm_gated", "mamba_ssm.ops.triton.ssd_combined"
    sys.modules.update(dict.fromkeys(names, mock.Mock(RMSNorm=GatedRMSNorm, mamba_chunk_scan_combined=mamba_scan)))
    importlib.import_module("megatron.core.ssm.mamba_mixer")
    for name in names:
        del sys.modules[name]


def install():
    from megatron.core.ssm.gated_delta_net import common, gdn
    from megatron.core.transformer.experimental_attention_variant import csa, dsa

    common.HAVE_FLA = True
    common.l2norm = gdn.l2norm = common.torch_l2norm
    gdn.chunk_gated_delta_rule, gdn.causal_conv1d = gdn.torch_chunk_gated_delta_rule, causal_conv1d
    # An indexer rotates its queries and keys alike, which leaves their products as they are.
    csa.rotate_activation = dsa.rotate_activation = lambda x: x
