# Llama 3 70B as a Q5_1 GGUF in two parts, on two Quadro RTX 8000s.
# Name any part. Turing cards run the reference kernels, in float16.
model: /models/llama-3-70b-Q5_1-00001-of-00002.gguf
quantization: gguf
tensor-parallel-size: 2
gpu-memory-utilization: 0.95
enforce-eager: true
