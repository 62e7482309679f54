"""The one engine, in the host process. It is trusted.

It may import `broker`, `gateway`, `output`, `policy`, `profiles`, `store`, `wire` and `language`.
Read it in this order:

    a cell      engine, plan, cell_run, turn
    a worker    lifecycle, worker, process, enforcement, pool
    a denial    scope, approvals, learning, withheld
    from a worker, all of it untrusted: output_stream, questions, tools
"""
