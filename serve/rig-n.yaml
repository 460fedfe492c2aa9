# Gemma 4 31B on a DGX Spark, whose 128 GB the CPU and the GPU share.
# NVFP4 files are not read, so the 16-bit weights are quantized. `jaxinfer convert` does that once.
model: google/gemma-4-31B-it
served-model-name: gemma4
quantization: int4
