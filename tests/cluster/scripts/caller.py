"""Evaluates each line of its input, and prints the result or the error."""

import json
import socket
import ssl
import sys
from urllib.request import Request, urlopen

import envshard


def post(url, token, ca=None, **body):
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    context = ca and ssl.create_default_context(cadata=ca)
    return json.load(urlopen(Request(url, json.dumps(body).encode(), headers), context=context))


def certificate(host):
    return ssl.get_server_certificate((socket.gethostbyname(host), 8000))


names = {"envshard": envshard, "post": post, "certificate": certificate}
for line in sys.stdin:
    try:
        print(json.dumps(eval(line, names), default=repr))
    except Exception as error:
        print(json.dumps(repr(error)))
