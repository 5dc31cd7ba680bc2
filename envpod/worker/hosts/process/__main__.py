"""An instance's process, where the worker cannot be forked. It imports the env itself."""

import pickle
import socket
import sys

import msgspec

from envpod.settings import Settings
from envpod.worker import loading
from envpod.worker.hosts.process import child
from envpod.worker.hosts.process.channel import Channel
from envshard.net.stream import close_in_forks

if __name__ == "__main__":
    settings, description, begin = pickle.loads(sys.stdin.buffer.read())
    channel = Channel(close_in_forks(socket.socket(fileno=int(sys.argv.pop()))), cpu=begin.cpu)
    channel.socket.set_inheritable(False)
    maker, served = loading.load(msgspec.msgpack.decode(settings, type=Settings))
    if description:
        served.adopt(description)
    child.run(channel, begin, maker, served)
