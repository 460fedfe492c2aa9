# Llama 3 8B in GPTQ (5.7 GB), on an RTX 3050 Laptop with 4 GiB.
# With no flags the embedding and most MLPs go to the host, and the context is 4096 tokens.
model: /models/llama-3-8b-w4a16
# If no desktop shares the card, this keeps more on it:
# gpu-memory-utilization: 1.0
