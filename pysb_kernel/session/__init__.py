"""The one engine, in the host process. It is trusted.

It may import `output`, `policy`, `profiles`, `store` and `wire`, and of `broker` only the two
modules that describe what both share: `folders` and `usage`. Read it in this order:

    a cell      engine, plan, cell_run, turn
    a worker    lifecycle, worker, process, enforcement, pool
    a denial    scope, approvals, learning, withheld
    from a worker, all of it untrusted: output_stream, questions, tools
"""
