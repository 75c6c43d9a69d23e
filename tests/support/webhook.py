"""A webhook on loopback that records the alerts it receives."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


class _WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.status == 200:
            self.server.alerts.append(alert)
        self.send_response(self.server.status)
        self.end_headers()


@contextlib.contextmanager
def run_webhook():
    """Yield a server with the attributes `url`, `alerts`, and `status`, which it responds with."""
    with HTTPServer(("127.0.0.1", 0), _WebhookHandler) as server:
        server.alerts, server.status, server.url = [], 200, f"http://127.0.0.1:{server.server_port}/hook"
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server
        finally:
            server.shutdown()
