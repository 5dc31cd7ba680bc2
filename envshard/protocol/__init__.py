"""The stream, as docs/internals.md specifies it. Any release may change it, with its `VERSION`."""

VERSION = 2
STREAM_PATH = "/v1/stream"
CLIENTS_PATH = "/v1/clients"
TOKEN_HEADER = "X-Envshard-Token"
GATEWAY_NAME = "gateway "  # How the name of a gateway's pool begins.
HTTP_NAME = "HTTP clients"  # The name of the pool behind a shard's own JSON routes.
