"""A process for each instance.

In the worker, `remote.py` stands in for the instance and its runner, and `process.py` starts and
ends the process. In that process, `child.py` runs the real ones.
"""
