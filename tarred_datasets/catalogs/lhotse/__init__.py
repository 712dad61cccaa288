"""Lhotse's cuts, in Shar archives or over files of their own."""
