"""Encoded audio to float32 samples."""
