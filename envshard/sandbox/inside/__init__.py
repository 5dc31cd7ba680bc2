"""The program that makes sandboxes, and that is each one's first process.

It is forked for every sandbox and command, so it imports only a little of Python, and none once
it runs: a later import would find a sandbox's own files.
"""
