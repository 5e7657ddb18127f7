"""Runs data preprocessing as the workflow does, but without Snakemake."""

import json
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

from cpift.config import SPLITS, HubSource, TaskData
from cpift.data.chat.tokenization import ChatFormat, install_chat_template
from cpift.data.decontamination import TokenTablePaths, decontaminate_tables
from cpift.data.io.hub import download_split
from cpift.data.io.sources import find_task_sources
from cpift.data.preprocess import tokenize_source
from cpift.data.source_rows import read_source
from cpift.data.statistics import summarize_task
from cpift.report.data_summary import describe_data, describe_data_warnings
from tiny import make_tokenizer

# Renders every field of a message, so that any difference between two records changes their tokens.
ALL_FIELDS_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


class PreprocessResult(NamedTuple):
    directory: Path
    summary: dict

    def read_column(self, split, name):
        return pq.read_table(self.directory / f"{split}.parquet")[name].to_pylist()

    @property
    def tokens(self):
        return {
            s: list(zip(self.read_column(s, "input_ids"), self.read_column(s, "loss_mask"), strict=True))
            for s in SPLITS
        }

    @property
    def split_sizes(self):
        return [len(rows) for rows in self.tokens.values()]

    @property
    def terminal_output(self):
        return "\n".join([*describe_data({"t": self.summary}, {"t": "f1"}), *describe_data_warnings("t", self.summary)])


def make_user_turn(content, **keys):
    return {"role": "user", "content": content, **keys}


def make_assistant_turn(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def make_prompt_records(prompts, answer="on"):
    return [{"prompt": f"lamp {prompt}", "completion": answer} for prompt in prompts]


def write_records(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_task_data(name="t", **keys):
    return TaskData(name=name, **{key: str(value) if isinstance(value, Path) else value for key, value in keys.items()})


def read_conversations(train, **keys):
    task = make_task_data(train=train, **keys)
    return [entry.conversation for entry in read_source(task, find_task_sources(task).by_split["train"], 0).entries]


def preprocess_tasks(directory, tasks, template=None, max_length=1024, seed=0, processes=1):
    tokenizer = make_tokenizer(template=template)
    install_chat_template(tokenizer, None)
    chat, tables, reports, sources = ChatFormat(tokenizer, max_length), {s: {} for s in SPLITS}, {}, {}
    for task in tasks:
        (task_directory := directory / task.name).mkdir(parents=True, exist_ok=True)
        sources[task.name], reports[task.name] = find_task_sources(task), {}
        for split, source in sources[task.name].by_split.items():
            if isinstance(source.location, HubSource):
                download_split(source.location, task_directory / split)
            for output_split in source.output_splits:
                tokens = task_directory / ("train.parquet" if output_split == "train" else f"{output_split}.candidates")
                tables[output_split][task.name] = TokenTablePaths(tokens, task_directory / f"{output_split}.prompts")
            targets = {output_split: tables[output_split][task.name] for output_split in source.output_splits}
            reports[task.name][split] = tokenize_source(
                task, source, chat, max_length, seed, targets, task_directory / split, processes
            )
    seen, counts = [*tables["train"].values()], {}
    for split, required_tasks in (("validation", tables["train"].keys()), ("test", ())):
        targets = {task.name: directory / task.name / f"{split}.parquet" for task in tasks}
        counts[split] = decontaminate_tables(tables[split], seen, targets, required_tasks)
        seen += tables[split].values()
    return {
        name: PreprocessResult(
            directory / name,
            summarize_task(task_directory, {s: counts[s][name] for s in counts}, sources[name].skipped),
        )
        for name, task_directory in reports.items()
    }


def preprocess_task(directory, train, template=None, max_length=1024, seed=0, **keys):
    return preprocess_tasks(directory, [make_task_data(train=train, **keys)], template, max_length, seed)["t"]
