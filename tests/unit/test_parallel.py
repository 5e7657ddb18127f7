"""Tokenizing on several processes gives the same results as on one."""

import pytest

from cpift.errors import UserError
from preparing import make_task_data, preprocess_tasks, write_records


def test_process_count_changes_neither_the_tables_nor_the_first_error(tmp_path):
    rows = [{"prompt": f"q {n}", "completion": "a " * (n % 40 + 1)} for n in range(3000)]
    tasks = [make_task_data(train=write_records(tmp_path / "rows.jsonl", rows))]
    prepared = [preprocess_tasks(tmp_path / str(n), tasks, max_length=64, processes=n)["t"] for n in (1, 3)]
    assert prepared[0].summary == prepared[1].summary
    assert prepared[0].summary["splits"]["train"]["longest"] == 64
    assert (tmp_path / "1/t/train.parquet").read_bytes() == (tmp_path / "3/t/train.parquet").read_bytes()
    failing_template = "{% for m in messages %}"
    failing_template += "{{ raise_exception('no') if '777' in m.content else m.content + eos_token }}{% endfor %}"
    errors = []
    for process_count in (1, 3):
        with pytest.raises(UserError, match=r"row \d?778") as raised:
            preprocess_tasks(tmp_path / "rejected", tasks, failing_template, processes=process_count)
        errors.append(str(raised.value))
    assert errors[0] == errors[1]
