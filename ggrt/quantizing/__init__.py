"""Quantization: weights as blocks of small integers."""
