"""The HTML report, the terminal summary and model cards."""
