"""A leave-one-out score for label errors. Unlike a model's loss, it is unaffected by memorization."""

from collections.abc import Sequence

import numpy as np


def compute_centroid_margins(prompts: Sequence[np.ndarray], labels: Sequence[str]) -> np.ndarray:
    """Return each row's cosine with the nearest other label's centroid, minus its cosine with its label's centroid.

    A row's vector is the IDF-weighted set of its prompt tokens, and is excluded from its label's centroid. `labels`
    must have at least two distinct values.
    """
    token_sets = [np.unique(prompt) for prompt in prompts]
    _, token_indices, document_counts = np.unique(np.concatenate(token_sets), return_inverse=True, return_counts=True)
    columns = np.split(token_indices, np.cumsum([len(tokens) for tokens in token_sets])[:-1])
    idf = np.log(len(token_sets) / document_counts)
    vectors = [_normalize_vector(idf[indices]) for indices in columns]
    label_names, label_ids = np.unique(labels, return_inverse=True)
    centroids = np.zeros((len(label_names), len(document_counts)))
    for label_id, indices, vector in zip(label_ids, columns, vectors, strict=True):
        centroids[label_id, indices] += vector
    squared_norms, margins = np.square(centroids).sum(1), []
    for label_id, indices, vector in zip(label_ids, columns, vectors, strict=True):
        dot_products, leave_one_out_norms = centroids[:, indices] @ vector, squared_norms.copy()
        leave_one_out_norms[label_id] += vector @ vector - 2 * dot_products[label_id]
        dot_products[label_id] -= vector @ vector
        cosines = dot_products / np.sqrt(leave_one_out_norms.clip(1e-9))
        margins.append(np.delete(cosines, label_id).max() - cosines[label_id])
    return np.array(margins)


def _normalize_vector(values: np.ndarray) -> np.ndarray:
    return values / (float(np.linalg.norm(values)) or 1)
