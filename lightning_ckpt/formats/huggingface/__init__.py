"""Weights as the Hugging Face libraries store them: in a safetensors file, or in a directory of several."""
