"""Arranges the models' answers to the general prompts for the report and the terminal."""

from cpift.report.results import RunResults


def group_general_answers(results: RunResults) -> dict[str, dict[str, str]]:
    """Return the answers by prompt and model. One that reached the token limit ends with an ellipsis."""
    answers: dict[str, dict[str, str]] = {}
    for row in results.tables["general_answers"].to_dict("records") if "general_answers" in results.tables else ():
        answers.setdefault(row["prompt"], {})[row["model"]] = row["answer"] + ("" if row["is_finished"] else "…")
    return answers
