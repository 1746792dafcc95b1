"""Follows non-finite output elements back through a program, to the operation that made them.

Read it in this order:

    tags          the marks on the elements that are being followed
    backward      carries tags from a block's outputs to its inputs, and notes each possible origin
    dataflow      carries tags through one operation
    events        records what happened to an element between its origin and the output
    loops         carries tags through a loop
    skip          avoids stepping through most iterations: `skip_alike` in small loops, `skip_oldest` in
                  large ones, and `suppress` where a fault recurs
    compiled_only names the division behind an infinity that only a compiled run gives
    decisions     starts a search where a non-finite value became a condition, an index or an error
"""
