"""Download errors include the Hub's explanation. The tests use a mock Hub on the loopback interface."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cpift.errors import summarize_error
from running import ENVIRONMENT

COMMIT = "a" * 40
DOWNLOAD_SCRIPT = """
from cpift.errors import UserError
from cpift.models.importing.download import download_model

for model, revision in (("org/gated", None), ("org/mistyped", None), ("org/gated", "absent")):
    try:
        download_model(model, revision)
    except UserError as error:
        print(error)
"""


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        status_code, headers, body = 401, {"X-Error-Code": "RepoNotFound"}, {}
        if "absent" in self.path:
            status_code, headers = (
                404,
                {"X-Error-Code": "RevisionNotFound", "X-Error-Message": "Invalid rev id: absent"},
            )
        elif self.path.startswith("/api/models/org/gated"):  # a gated model's metadata is public
            files = [{"type": "file", "path": "config.json", "size": 2, "oid": COMMIT}]
            status_code, headers, body = 200, {}, files if "/tree/" in self.path else {"id": "org/gated", "sha": COMMIT}
        elif "gated" in self.path:
            headers = {"X-Error-Code": "GatedRepo", "X-Error-Message": "Access to org/gated is restricted."}
        self.send_response(status_code)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(json.dumps(body).encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_gated_model_mistyped_id_and_wrong_revision_give_distinct_errors(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        environment = {name: value for name, value in ENVIRONMENT.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
        output = subprocess.check_output([sys.executable, "-c", DOWNLOAD_SCRIPT], env=environment, text=True)
        server.shutdown()
    gated, mistyped, wrong_revision = output.splitlines()
    assert "Cannot access gated repo" in gated
    assert "Access to org/gated is restricted." in gated
    assert "Repository Not Found" in mistyped
    assert "correct `repo_id`" in mistyped
    assert "Invalid rev id: absent" in wrong_revision


def test_error_summary_includes_the_line_after_a_trailing_colon():
    assert summarize_error(ValueError("Cannot load:\n\n  size mismatch\nmore")) == "Cannot load: size mismatch"
    assert summarize_error(ValueError("Size mismatch.\nmore")) == "Size mismatch."
    assert summarize_error(KeyError()) == "KeyError"
