"""An HTTPS front on loopback for the tests' S3 server. It enforces rules of R2 and GCS, and can misbehave.

R2 wants all parts but the last to have one size. GCS rejects botocore's newer checksums and its aws-chunked
bodies. Both check Content-MD5.
"""

import base64
import hashlib
import http.client
import ipaddress
import ssl
import threading
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def write_certificate(path):
    """One file with a key and its self-signed certificate for 127.0.0.1."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=tidemill tests")
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    day = timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(private + certificate.public_bytes(pem))


class StrictFront(ThreadingHTTPServer):
    """`faults` lists what is still to go wrong, in order: (kind of request, "damage" | "lose" | "mute").

    A damaged request has a bit flipped, a lost one never arrives, and a muted one is done but not answered.
    """

    def __init__(self, server, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        write_certificate(certificate := folder / "certificate.pem")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.behind = server.port
        self.options = server.options | {
            "endpoint_url": f"https://127.0.0.1:{self.server_port}",
            "client_kwargs": {"verify": str(certificate)},
        }
        self.faults, self.answers, self.parts = [], [], defaultdict(dict)
        self.mutex = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def take_fault(self, kind):
        with self.mutex:
            return self.faults.pop(0)[1] if self.faults and self.faults[0][0] == kind else None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        query = dict(parse_qsl(urlsplit(self.path).query))
        kinds = {"PUT": "part", "POST": "complete"} if "uploadId" in query else {}
        kind = kinds.get(self.command, self.command)
        body = self.read_body()
        fault = self.server.take_fault(kind)
        if fault == "damage":
            body = bytes([body[0] ^ 1]) + body[1:]
        if fault != "lose":
            status, headers, reply = self.refusal(kind, query, body) or self.forward(body)
            self.server.answers.append((kind, status))
        if fault in ("lose", "mute"):
            self.close_connection = True
            return
        self.send_response_only(status)
        if self.command != "HEAD":
            headers["content-length"] = len(reply)
        for name in headers.keys() - {"transfer-encoding", "connection"}:
            self.send_header(name, headers[name])
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while (chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)) != b"\r\n":
            body += chunk[:-2]
        return body

    def refusal(self, kind, query, body):
        code, parts = None, self.server.parts[query.get("uploadId")]
        digest = base64.b64encode(hashlib.md5(body).digest()).decode()
        if any("checksum" in name.lower() or name.lower() == "x-amz-trailer" for name in self.headers):
            code = "UnsupportedChecksum"
        elif self.headers.get("Content-MD5", digest) != digest:
            code = "BadDigest"
        elif kind == "part":
            parts[int(query["partNumber"])] = len(body)
        elif kind == "complete":
            *sizes, last = (parts[number] for number in sorted(parts))
            code = "InvalidPart" if len(set(sizes)) > 1 or last > sizes[0] else None
        return code and (400, {}, f"<Error><Code>{code}</Code><Message>refused</Message></Error>".encode())

    def forward(self, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.behind)
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        connection.request(self.command, self.path, body, headers)
        with connection.getresponse() as response:
            answer = response.status, {k.lower(): v for k, v in response.getheaders()}, response.read()
        connection.close()
        return answer
