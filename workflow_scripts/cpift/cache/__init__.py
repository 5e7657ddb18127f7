"""The build cache: job specs, cache keys, output metadata and atomic commits."""
