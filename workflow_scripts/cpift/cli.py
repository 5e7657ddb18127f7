"""The `cpift` command. `init` creates a project, and `run` executes Snakemake with the live view."""

import argparse
import os
import sys
from pathlib import Path
lazy from importlib.metadata import PackageNotFoundError, version

_PACKAGE_DIRECTORY = Path(__file__).parent
# A wheel holds the workflow in cpift/shipped/. A source checkout holds it in the repository root.
_WHEEL_DIRECTORY = _PACKAGE_DIRECTORY / "shipped"
_WORKFLOW_DIRECTORY = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.exists() else _PACKAGE_DIRECTORY.parents[1]
SNAKEFILE = str(_WORKFLOW_DIRECTORY / "Snakefile")  # Users' Snakefiles import this for `include` and `module`.

_CONFIG_FILES = "config/config.yaml", "slurm/config.yaml"
_DEFAULT_PROFILE = "profiles/default/config.yaml"
_SNAKEFILE_LOCATIONS = "Snakefile", "snakefile", "workflow/Snakefile", "workflow/snakefile"  # searched by Snakemake
_PROJECT_SNAKEFILE = """\
# Lets `snakemake` run the installed cpift workflow on config/config.yaml. Add further rules at the end.

from cpift.cli import SNAKEFILE


include: SNAKEFILE


rule default:
    input:
        rules.all.input,
"""


def create_project(directory: Path) -> None:
    """Write a config, a Slurm profile, a Snakefile and its default profile to `directory`. Overwrite no file."""
    if existing_paths := [directory / name for name in _CONFIG_FILES if os.path.lexists(directory / name)]:
        sys.exit(f"{existing_paths[0]} already exists, so nothing was written. Move it, or choose another directory.")
    contents = {name: (_WORKFLOW_DIRECTORY / name).read_bytes() for name in _CONFIG_FILES}
    has_workflow = any(os.path.lexists(directory / name) for name in (*_SNAKEFILE_LOCATIONS, _DEFAULT_PROFILE))
    if not has_workflow:
        contents["Snakefile"] = _PROJECT_SNAKEFILE.encode()
        contents[_DEFAULT_PROFILE] = (_WORKFLOW_DIRECTORY / _DEFAULT_PROFILE).read_bytes()
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    if has_workflow:
        print(f"{directory} already holds a Snakemake workflow, so no Snakefile was written.")
    print(f"Edit {directory / _CONFIG_FILES[0]}, or keep the demo config. Then, in {directory}: cpift run --cores 2")


def run_workflow(snakemake_arguments: list[str]) -> None:
    """Replace this process with Snakemake, using the live view unless the arguments select a logger."""
    has_logger = any(argument.startswith("--logger") for argument in snakemake_arguments)
    options = [f"--snakefile={SNAKEFILE}", *([] if has_logger else ["--logger=cpift"])]
    os.execv(sys.executable, [sys.executable, "-m", "snakemake", *options, *snakemake_arguments])


def get_version() -> str:
    try:
        return version("cpift")
    except PackageNotFoundError:
        return "(not installed)"


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        run_workflow(sys.argv[2:])
    parser = argparse.ArgumentParser(prog="cpift", description="Fine-tune one language model on several tasks.")
    parser.add_argument("--version", action="version", version=f"cpift {get_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    init_parser = commands.add_parser("init", help="write a config, a Snakefile and a Slurm profile to a directory")
    init_parser.add_argument("directory", type=Path)
    commands.add_parser("run", help="run the workflow; takes Snakemake's arguments", add_help=False)
    try:
        create_project(parser.parse_args().directory)
    except OSError as error:
        sys.exit(f"cannot create the project: {error}. Choose a writable directory.")


if __name__ == "__main__":
    main()
