# A small real model, from the Hub to six Megatron ranks. It runs on a laptop.
source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
destination: out
to: megatron
tp: 3
pp: 2
