"""Core selection, overlap and clustering, without torch."""
