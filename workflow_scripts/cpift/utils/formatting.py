"""Formatting of text and numbers for the terminal and the report."""

from collections.abc import Sequence


def escape_unprintable(text: str) -> str:
    """Replace line breaks, terminal codes and other unprintable characters with escape sequences."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def truncate_middle(text: str, max_length: int = 400) -> str:
    return text if len(text) <= max_length else f"{text[: max_length // 2]} … {text[-max_length // 2 :]}"


def format_text_table(rows: Sequence[Sequence[str]]) -> str:
    """Align `rows` in columns: the first column to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]).rstrip() for row in rows
    )


def format_points(score: float) -> str:
    """Format a `score` between 0 and 1 as percentage points."""
    return f"{100 * score:.1f}"


def format_count(count: int, noun: str) -> str:
    """Format `count` with `noun` in the singular or plural, as in "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_scored_count(scored_count: int, excluded_count: int) -> str:
    """Format the number of scored rows, as "90 of 100" if any rows were excluded."""
    return f"{scored_count:,} of {scored_count + excluded_count:,}" if excluded_count else f"{scored_count:,}"


def format_list(names: Sequence[str], max_count: int | None = None) -> str:
    """Join `names` as "a, b and c". A list longer than `max_count` ends with "and 3 others"."""
    if max_count and len(names) > max_count:
        names = [*names[: max_count - 1], f"{len(names) - max_count + 1} others"]
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
