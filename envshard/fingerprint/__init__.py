"""What code an env is. Stored snapshots hold these hashes, so they must stay as they are.

`sources` hashes files, `objects` what only the trainer's process has, and `own_code` joins the two.
"""
