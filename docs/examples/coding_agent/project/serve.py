"""The development server. It takes a free port, and reads shop.py again for each request."""

import runpy
from wsgiref.simple_server import make_server


def application(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/html")])
    return [runpy.run_path("shop.py")["page"]().encode()]


with make_server("127.0.0.1", 0, application) as server:
    print(f"Serving on port {server.server_port}", flush=True)
    server.serve_forever()
