# Snakemake deletes a rule's outputs before a job starts, so all other rules declare symlinks to their results. This
# rule declares the result itself, as a `log`: Snakemake never deletes the log of a rule that has no command.
rule result:
    """Make each path in the output directory usable as a target, or as an input of a user's rule."""
    input:
        context.get_link_path("{path}"),
    log:
        str(CONFIG.output_directory / "{path}"),
    wildcard_constraints:
        path=context.output_path_pattern,
    localrule: True
