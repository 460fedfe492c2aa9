"""The quantized tensor, its encodings, and our quantizers."""
