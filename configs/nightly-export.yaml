# The newest iteration of a live run, for serving. The config and tokenizer come from the model that it started from.
source: /checkpoints/run
destination: s3://models/nightly
to: hf
hf-config: /checkpoints/base-model
dtype: bf16
check-finite: true
keep-versions: 7
metrics-file: /checkpoints/metrics/nightly-export.prom
