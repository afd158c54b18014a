"""Reading text in images with the PaddleOCR models."""
