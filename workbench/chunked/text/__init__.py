"""Text embeddings from a Hugging Face model."""
