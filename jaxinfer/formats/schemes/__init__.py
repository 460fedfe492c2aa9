"""The quantized formats that live in safetensors files, one module each."""
