"""The built-in metrics. cpift/config/metrics.py registers them."""
