"""MinIO behind a proxy on loopback that gives it the ways of other stores, and their faults."""

import contextlib
import http.client
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

ERROR = "<Error><Code>InvalidPart</Code><Message>{}</Message></Error>"


@contextlib.contextmanager
def proxy(env, *quirks):
    """Gives the variables for a client.

    equal parts     as R2: all parts have one size, but for the last, which is no larger
    short listing   ListParts leaves out the last of several parts
    short object    an object of several parts is said to have half its size
    no completion   completing an upload is refused
    """
    sizes = defaultdict(dict)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def handle_request(self):
            query = parse_qs(urlsplit(self.path).query)
            upload, body = query.get("uploadId", [""])[0], self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if "partNumber" in query:
                sizes[upload][int(query["partNumber"][0])] = len(body)
            if upload and self.command == "POST":
                *most, last = (size for _, size in sorted(sizes[upload].items()))
                is_uneven = most and (len(set(most)) > 1 or last > most[0])
                if "no completion" in quirks or ("equal parts" in quirks and is_uneven):
                    return self.reply(400, [], ERROR.format("The parts do not suit this store.").encode())
            server = http.client.HTTPConnection(urlsplit(env["AWS_ENDPOINT_URL"]).netloc)
            server.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            with contextlib.closing(server):
                answer = server.getresponse()
                data = answer.read()
            if upload and self.command == "GET" and "short listing" in quirks and data.count(b"<Part>") > 1:
                data = re.sub(rb"(.*)<Part>.*?</Part>", rb"\1", data, flags=re.DOTALL)
            headers = [(k, v) for k, v in answer.getheaders() if k not in ("Content-Length", "Transfer-Encoding")]
            length = int(answer.getheader("Content-Length", 0)) if self.command == "HEAD" else len(data)
            is_short = "short object" in quirks and self.command == "HEAD" and length > 6 << 20
            return self.reply(answer.status, headers, data, length // 2 if is_short else length)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

        def reply(self, status, headers, data, length=None):
            self.send_response_only(status)
            for key, value in [*headers, ("Content-Length", len(data) if length is None else length)]:
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"}
        finally:
            server.shutdown()
