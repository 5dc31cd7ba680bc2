"""The program that makes sandboxes, and that is each one's first process.

The *holder* is the process that has the `Sandbox` object, and sends requests here. This program is
forked for every sandbox and command, so it imports only a little of Python. It imports nothing once
it runs, since a later import would find a sandbox's own files.
"""
