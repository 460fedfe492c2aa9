# gpt-oss-120b as published, in MXFP4, on an RTX 4090 with 64 GB of RAM.
# The plan keeps 32768 tokens of context and all attention on the card; the host computes the experts that do not fit.
model: openai/gpt-oss-120b
served-model-name: gpt-oss
