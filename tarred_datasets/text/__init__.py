"""Transcripts to token IDs."""
