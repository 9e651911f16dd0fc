# The newest iteration of a live run, for evaluation on fewer GPUs. Readers open /checkpoints/eval/latest.
source: /checkpoints/run
destination: /checkpoints/eval
to: megatron
tp: 2
pp: 1
weights-only: true
check-finite: true
keep-versions: 3
metrics-file: /checkpoints/metrics/nightly-reshard.prom
