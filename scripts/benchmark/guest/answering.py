"""A server that prints its port, and gives each connection one small HTTP response."""

import socket

RESPONSE = b"HTTP/1.0 200 OK\r\n\r\nhello\n"

if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as server:
        print(server.getsockname()[1], flush=True)
        while True:
            with server.accept()[0] as client:
                client.recv(4096)
                client.sendall(RESPONSE)
