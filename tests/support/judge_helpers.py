"""A scripted OpenAI-compatible judge server on loopback."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def build_completion(content, finish_reason="stop"):
    return json.dumps({"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]}).encode()


@contextmanager
def start_judge_server():
    """Start a server that returns the replies in `script[answer]` in order, repeating the last one.

    A reply is a message's text, a whole body, a status code, a (status code, body) pair, a delay in seconds before
    disconnecting, or None to disconnect immediately.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            answer = json.loads(request["messages"][1]["content"])["to_grade"]
            server.seen.append((self.path, self.headers["Authorization"], answer))
            server.last_request, server.last_headers = request, self.headers
            replies = server.script[answer]
            reply = replies.pop(0) if replies[1:] else replies[0]
            if reply is None or isinstance(reply, float):
                time.sleep(reply or 0)
                return
            status, reply = reply if isinstance(reply, tuple) else (reply if isinstance(reply, int) else 200, reply)
            body = reply if isinstance(reply, bytes) else build_completion(reply)
            self.send_response(status)
            self.send_header(*server.retry_header)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        server.retry_header = "retry-after-ms", "1"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield server
        finally:
            server.shutdown()
