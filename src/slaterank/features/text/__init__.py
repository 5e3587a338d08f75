"""Text as terms and character n-grams, and as the vectors of a pretrained model."""
