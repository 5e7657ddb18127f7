import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cpift.evaluation.centroid_margins import compute_centroid_margins

ROWS = st.lists(st.tuples(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.sampled_from("abc")), min_size=2)


def compute_cosine(a, b):
    return a @ b / (np.linalg.norm(a) * np.linalg.norm(b) or 1)


@given(ROWS.filter(lambda rows: len({label for _, label in rows}) > 1))
def test_margins_match_explicit_leave_one_out(rows):
    prompts, labels = [np.array(prompt) for prompt, _ in rows], np.array([label for _, label in rows])
    present = np.array([np.isin(np.arange(10), prompt) for prompt in prompts])
    weighted = present * np.log(len(rows) / present.sum(0).clip(1))
    unit_vectors = weighted / np.linalg.norm(weighted, axis=1, keepdims=True).clip(1e-12)
    for index, margin in enumerate(compute_centroid_margins(prompts, list(labels))):
        others = np.arange(len(rows)) != index
        cosines = {
            label: compute_cosine(unit_vectors[index], unit_vectors[others & (labels == label)].sum(0))
            for label in set(labels)
        }
        label_cosine = cosines.pop(labels[index])
        assert abs(margin - (max(cosines.values()) - label_cosine)) < 1e-6


def test_mislabeled_row_has_highest_margin():
    prompts = [np.array([0, 1 + index % 2, 10 + index]) for index in range(20)]
    labels = ["odd" if index % 2 or index == 6 else "even" for index in range(20)]
    assert compute_centroid_margins(prompts, labels).argmax() == 6
