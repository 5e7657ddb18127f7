"""Data preprocessing: reads users' files, assigns splits, and writes token tables."""
