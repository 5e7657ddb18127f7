"""The live view, enabled by `--logger cpift`. Snakemake discovers the plugin by this package's name.

Every Snakemake process imports this package at startup, before a Snakefile has selected a copy of cpift through
`sys.path`. This package must therefore not import cpift.
"""

from snakemake_logger_plugin_cpift.view import LogHandler

__all__ = ["LogHandler"]
