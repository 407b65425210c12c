"""Image files, embedding, pairs and splits."""
