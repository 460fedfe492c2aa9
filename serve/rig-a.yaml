# A 70B model in 16 bits (138 GB) on four RTX 3090s, with 55 GB of RAM.
# It is quantized a slice at a time while it loads, so the host never holds it.
model: /models/miqu-70b
load-in-4bit: true
# The plan picks -tp 4 and the whole context. To quantize only once: jaxinfer convert MODEL OUT -q int4
