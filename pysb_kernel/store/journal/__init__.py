"""The undo journal's side in the host: what each step did to files, and how to take it back.

`steps` makes a step from the brokers' records, `replay` carries out a step's actions in either
direction, and `history` keeps the tree of steps on disk. The command uses them with no session.
"""
