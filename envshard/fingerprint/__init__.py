"""Hashes an env's code. Stored snapshots hold these hashes, so the method must not change.

`sources` hashes files, `objects` what only the trainer's process has, and `own_code` joins the two.
"""
