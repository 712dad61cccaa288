"""What the commands do with an existing dataset: index, verify, inspect and unpack it."""
