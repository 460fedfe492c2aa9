# TinyLlama on two RTX 3090s that have no peer-to-peer link.
model: TinyLlama/TinyLlama-1.1B-Chat-v1.0
tensor-parallel-size: 2
load-in-4bit: true
# Twice the model's own context: RoPE is scaled, and a warning says so.
max-model-len: 4096
kv-cache-dtype: fp8_e5m2
# GiB of RAM for the pages of requests that are pushed off the cards.
swap-space: 2
gpu-memory-utilization: 0.9
enforce-eager: true
