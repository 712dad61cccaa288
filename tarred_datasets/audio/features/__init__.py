"""Features of padded batches, as torch modules."""
