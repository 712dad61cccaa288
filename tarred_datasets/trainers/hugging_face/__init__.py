"""Hugging Face's Trainer on our Loaders."""
