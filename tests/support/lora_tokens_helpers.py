"""A tiny model whose stop token is untrained."""

from safetensors.torch import load_file, save_file

from tiny import make_model

STOP_ID = 3


def make_untrained_model(directory, family="llama", tied=True, stop_id=STOP_ID):
    """Save a model whose stop token's row equals those of seven unused tokens and of a lower id, which wins ties."""
    make_model(directory, family, tie_word_embeddings=tied, final_logit_softcapping=10.0)
    tensors = load_file(directory / "model.safetensors")
    for matrix in (values for values in tensors.values() if len(values) == 267):
        matrix[[stop_id - 1, *range(260, 267)]] = matrix[stop_id].clone()
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    return directory
