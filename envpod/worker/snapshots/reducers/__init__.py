"""What pickle loses and envs rely on, one kind in each module.

Stored snapshots call the functions named `restore...` here, so a move needs a row in
`unpickling.py`.
"""
