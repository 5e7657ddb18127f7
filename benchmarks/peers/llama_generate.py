"""Greedy answers from llama.cpp's server, which batches the requests that are in flight."""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import requests

SLOTS, TOKENS_PER_SLOT = 64, 512

request, answer = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
url = f"http://127.0.0.1:{port}"
options = {"model": request["file"], "port": port, "threads": request["threads"], "parallel": SLOTS}
options |= {"ctx-size": SLOTS * TOKENS_PER_SLOT, "cache-ram": 0}


def is_ready():
    with suppress(requests.ConnectionError):
        return requests.get(f"{url}/health").ok


def request_completion(prompt):
    asked = {"prompt": prompt, "n_predict": request["limit"], "temperature": 0, "samplers": ["top_k"], "top_k": 1}
    return requests.post(f"{url}/completion", json=asked).json()["content"].strip()


words = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
with subprocess.Popen([request["server"], *words]) as server:
    try:
        while server.poll() is None and not is_ready():
            time.sleep(0.05)
        with ThreadPoolExecutor(SLOTS) as pool:
            answer.write_text(json.dumps({"answers": list(pool.map(request_completion, request["prompts"]))}))
    finally:
        server.terminate()
