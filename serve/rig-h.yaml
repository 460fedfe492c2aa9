# Command R+ as a GGUF, on two Quadro RTX 8000s. A folder of parts will do as the model.
# Its 131072 tokens do not fit, so the plan takes the longest context that does.
model: /models/command-r-plus
tensor-parallel-size: 2
