# Llama 3.1 70B in EXL2 at 2.4 bits, on one L40S.
# With no flags the plan keeps every layer on the card, and takes the longest context that fits.
model: /models/llama-3.1-70b-exl2-2.4bpw
# For about twice the context:
# kv-cache-dtype: int8
