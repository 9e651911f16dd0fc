# The Megatron flags for this checkpoint. Flags that you add after them win.
#
#   source megatron_flags.sh
#   torchrun ... "$CHECKPOINT/megatron_launcher.py" pretrain_gpt.py "${MEGATRON_FLAGS[@]}" <data and training flags>
#
# Megatron has no flag for the activation 'relu'. The launcher adds one, and without it these flags are refused.

CHECKPOINT="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)"
MEGATRON_FLAGS=(
  --load "$CHECKPOINT"
  --exit-on-missing-checkpoint
  --num-layers 2
  --hidden-size 24
  --num-attention-heads 6
  --num-query-groups 6
  --kv-channels 4
  --ffn-hidden-size 64
  --max-position-embeddings 32
  --normalization LayerNorm
  --norm-epsilon 1e-05
  --no-bias-gelu-fusion
  --streamconv-activation relu
  --position-embedding-type learned_absolute
  --attention-dropout 0.0
  --hidden-dropout 0.1
  --tensor-model-parallel-size 1
  --pipeline-model-parallel-size 1
  --make-vocab-size-divisible-by 128
  --transformer-impl transformer_engine
  --padded-vocab-size 128
  --fp16
  --ckpt-format torch_dist
  --no-load-optim
  --no-load-rng
  --seq-length 32
  --micro-batch-size 1
  --tokenizer-type NullTokenizer  # the source had no tokenizer: give yours
  --vocab-size 101
)
