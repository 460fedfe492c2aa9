"""Checkpoints as transformers saves them: `config.json` beside safetensors files."""
