# OPT-175B to 96 rank files, on a cluster whose nodes all mount /checkpoints.
source: /checkpoints/opt-175b
destination: /checkpoints/opt-175b-tp8-pp12
to: megatron
tp: 8
pp: 12
verify: true
