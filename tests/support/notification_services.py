"""Mocks on loopback of the services that Apprise sends to."""

import contextlib
import email
import email.policy
import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from aiosmtpd.controller import Controller

from tests.support.processes import find_free_port, require_program


def create_tls_context(directory):
    """Return a server context for 127.0.0.1, and the path of its self-signed certificate."""
    key_path, certificate_path = directory / "key.pem", directory / "certificate.pem"
    options = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=mock"
    options += " -addext subjectAltName=IP:127.0.0.1"
    command = [require_program("openssl"), *options.split(), "-keyout", key_path, "-out", certificate_path]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_path, key_path)
    return context, certificate_path


class _JsonHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.status == 200:
            self.server.messages.append(message)
        self.send_response(self.server.status)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"ok")  # Slack's response, which Apprise checks.


@contextlib.contextmanager
def run_http_service(tls_context=None):
    """Yield a server with the attributes `address`, `url`, `messages`, and its response's `status`."""
    with HTTPServer(("127.0.0.1", 0), _JsonHandler) as server:
        server.messages, server.status, server.address = [], 200, f"127.0.0.1:{server.server_port}"
        server.url = f"{'https' if tls_context else 'http'}://{server.address}"
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server
        finally:
            server.shutdown()


class _SmtpRecorder:
    def __init__(self):
        self.messages, self.port = [], find_free_port()

    async def handle_DATA(self, server, session, envelope):
        self.messages.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"


@contextlib.contextmanager
def run_mail_server(tls_context=None):
    """Yield an object with the attributes `port` and `messages`. With `tls_context`, it requires STARTTLS."""
    recorder = _SmtpRecorder()
    options = {"tls_context": tls_context, "require_starttls": bool(tls_context), "server_hostname": "mock"}
    controller = Controller(recorder, "127.0.0.1", recorder.port, ready_timeout=60, **options)
    controller.start()
    try:
        yield recorder
    finally:
        controller.stop()
