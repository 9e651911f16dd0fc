"""flash-attention's GPT model."""

from streamconv.checkpoints.format import Format, Needs

FORMATS = (
    Format(
        name="flash-attn",
        description="the state dict and GPT2Config of flash-attention's GPTLMHeadModel",
        proof="loaded strictly by flash-attn, whole and on TP ranks, logits compared with transformers",
        writer="flash_attn.writing",
        options=("tp", "vocab_multiple", "max_shard_size", "config_only"),
        takes_others=False,
        needs=Needs(target="flash-attn"),
    ),
)
