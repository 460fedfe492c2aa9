# Mixtral 8x7B in AWQ on two A100s of 80 GB. Without tensor-parallel-size it fits one of 40 GB.
# Prompts are read in chunks, so the workspace does not grow with their length.
model: /models/mixtral-8x7b-awq
quantization: awq
tensor-parallel-size: 2
seed: 1234
