"""Deterministic random seeds."""

import hashlib


def derive_seed(*parts: object) -> int:
    """Return a 63-bit seed that depends only on `parts`, in any process and on any machine."""
    text = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "big") >> 1
