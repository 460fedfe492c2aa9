# Mixtral 8x22B as an IQ3_XS GGUF in five parts, on two Quadro RTX 8000s.
model: /models/mixtral-8x22b-IQ3_XS-00001-of-00005.gguf
quantization: gguf
tensor-parallel-size: 2
# Half of the model's own context.
max-model-len: 32k
gpu-memory-utilization: 0.95
enforce-eager: true
