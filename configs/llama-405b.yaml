# Llama 3.1 405B to torch_dist, which loads at any layout. The sizes only go into the flags file.
source: /checkpoints/llama-405b
destination: /checkpoints/llama-405b-dist
to: megatron-dist
tp: 8
pp: 16
first-stage-layers: 7 # 7 + 14 x 8 + 7 = 126 layers
last-stage-layers: 7
verify: true
