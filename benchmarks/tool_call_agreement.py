"""Compare `tool_call` with the checker of the Berkeley Function Calling Leaderboard, on perturbed reference calls.

    pip install --no-deps --ignore-requires-python --target /tmp/bfcl bfcl-eval
    PYTHONPATH=/tmp/bfcl python benchmarks/tool_call_agreement.py [--chats FILE] [--count 200]

The calls are those of BFCL's Python categories, reduced to one acceptable value per argument, or those in `--chats`.
"""

import argparse
import json
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from copy import deepcopy
from importlib.resources import files
from types import SimpleNamespace
from typing import Any

lazy from bfcl_eval.constants.enums import Language
lazy from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker

from cpift.config import TaskData
from cpift.data.chat.call_syntax import Call
from cpift.data.io.sources import find_task_sources
from cpift.data.source_rows import read_source
from cpift.evaluation.metrics.tool_calls import find_call_error

Case = tuple[list[Call], list[dict[str, Any]]]  # the reference calls and the function definitions

_CATEGORIES = "simple_python", "multiple", "parallel", "parallel_multiple"
_BFCL_TYPES = {"number": "float", "object": "dict"}


def select_first_values(value: Any) -> Any:
    """Return BFCL's `value` with each list of acceptable values reduced to its first. "" means omission."""
    if isinstance(value, dict):
        lists = {key: item if isinstance(item, list) and item else [item] for key, item in value.items()}
        return {key: select_first_values(items[0]) for key, items in lists.items() if items[0] != ""}
    return list(map(select_first_values, value)) if isinstance(value, list) else value


def read_bfcl_cases() -> Iterator[Case]:
    for category in _CATEGORIES:
        questions, answers = (
            map(
                json.loads, files("bfcl_eval").joinpath(f"{directory}/BFCL_v4_{category}.json").read_text().splitlines()
            )
            for directory in ("data", "data/possible_answer")
        )
        for question, answer in zip(questions, answers, strict=True):
            calls = (item for call in answer["ground_truth"] for item in call.items())
            yield (
                [{"name": name, "arguments": select_first_values(values)} for name, values in calls],
                question["function"],
            )


def read_chat_cases(path: str) -> Iterator[Case]:
    task = TaskData(name="chats", train=path)
    for entry in read_source(task, find_task_sources(task).by_split["train"], 0).entries:
        for message in entry.conversation.messages:
            if calls := message.get("tool_calls"):
                yield [call["function"] for call in calls], [tool["function"] for tool in entry.conversation.tools]


def convert_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON schema `schema` with BFCL's type names and with the keys that its checker requires."""
    converted = schema | {"type": _BFCL_TYPES.get(name := schema.get("type", "any"), name)}
    properties = {key: convert_schema(value) for key, value in schema.get("properties", {}).items()}
    items = {"items": convert_schema(schema.get("items", {}))} if converted["type"] in ("array", "tuple") else {}
    return {"required": []} | converted | {"properties": properties} | items


def list_acceptable_values(value: Any) -> list[Any]:
    """Return `value` in BFCL's form, which also lists the acceptable values in an object and in a list of objects."""

    def wrap_members(item: Any) -> Any:
        return {key: [member] for key, member in item.items()} if isinstance(item, dict) else item

    return [list(map(wrap_members, value)) if isinstance(value, list) else wrap_members(value)]


def run_bfcl_checker(actual: list[Call], expected: list[Call], functions: list[dict[str, Any]]) -> bool:
    functions = [function | {"parameters": convert_schema(function["parameters"])} for function in functions]
    answers = []
    for call in expected:
        properties = next(f for f in functions if f["name"] == call["name"])["parameters"]["properties"]
        values = {name: list_acceptable_values(value) for name, value in call["arguments"].items()}
        for name, schema in properties.items():  # as in BFCL's own answers, a default may be given or omitted
            if "default" in schema and call["arguments"].get(name, schema["default"]) == schema["default"]:
                values[name] = [*list_acceptable_values(schema["default"]), ""]
        answers.append({call["name"]: values})
    output = [{call["name"]: call["arguments"]} for call in actual]
    category = "parallel" if len(expected) > 1 else "multiple"
    return bool(ast_checker(functions, output, answers, Language.PYTHON, category, "model")["valid"])


def perturb_value(value: Any, generator: random.Random) -> Any:
    if isinstance(value, list | dict) and value and generator.random() < 0.6:
        key = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = perturb_value(value[key], generator)
        return value
    options = [None, json.dumps(value), [value]]
    if isinstance(value, str):
        options += [value.upper(), value.replace(" ", "_"), f" {value}.", f"{value}!", value[:-1], value.title()]
    elif isinstance(value, bool):
        options += [not value, int(value)]
    elif isinstance(value, int | float):
        options += [value + 1, -value, float(value), int(value)]
    elif isinstance(value, list):
        options += [value[::-1], value[1:], value * 2]
    elif isinstance(value, dict):
        options += [dict(reversed(value.items())), dict(list(value.items())[1:]), value | {"extra": 1}]
    return generator.choice(options)


def perturb_calls(case: Case, generator: random.Random) -> list[Call]:
    """Return the reference calls of `case` in random order, with one random change."""
    calls, functions = deepcopy(case)
    generator.shuffle(calls)
    call, arguments = calls[0], calls[0]["arguments"]
    properties = next(f for f in functions if f["name"] == call["name"])["parameters"].get("properties", {})
    name, extra_name = (generator.choice(list(names) or ["extra"]) for names in (arguments, properties))
    changes: list[Callable[[], object]] = [
        lambda: None,
        lambda: call.update(name=generator.choice([call["name"].upper(), generator.choice(functions)["name"]])),
        lambda: calls.pop(),
        lambda: calls.append(call),
        lambda: arguments.pop(name, None),
        lambda: arguments.update(extra=1),
        lambda: arguments.update({extra_name: properties.get(extra_name, {}).get("default", "x")}),
        *[lambda: arguments.update({name: perturb_value(arguments.get(name), generator)})] * 9,
    ]
    generator.choice(changes)()
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chats", help="a file of chats with tool calls")
    parser.add_argument("--count", type=int, default=200)
    options, generator = parser.parse_args(), random.Random(0)
    # The checker reads one flag from a module that imports every provider's SDK.
    model_config: Any = SimpleNamespace(MODEL_CONFIG_MAPPING={"model": SimpleNamespace(underscore_to_dot=False)})
    sys.modules["bfcl_eval.constants.model_config"] = model_config
    all_cases = list(read_chat_cases(options.chats) if options.chats else read_bfcl_cases())
    cases = [case for case in all_cases if run_bfcl_checker(case[0], *case)]
    print(f"BFCL accepts {len(cases)} of {len(all_cases)} unchanged references; the others are excluded")
    outcomes = Counter[str]()
    for case in generator.choices(cases, k=options.count):
        actual = perturb_calls(case, generator)
        error, is_accepted = find_call_error(actual, *case), run_bfcl_checker(actual, *case)
        if is_accepted == (error is None):
            outcomes["both accept" if is_accepted else "both reject"] += 1
        else:
            outcomes["differ"] += 1
            actual, expected = (
                [c for c in a if repr(c) not in map(repr, b)] for a, b in ((actual, case[0]), (case[0], actual))
            )
            print(f"tool_call: {error or 'correct'}\n  expected {expected}\n  actual   {actual}")
    print(dict(outcomes))


if __name__ == "__main__":
    main()
