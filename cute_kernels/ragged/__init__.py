"""Forward attention for batches whose sequences have their own lengths, pages and splits."""
