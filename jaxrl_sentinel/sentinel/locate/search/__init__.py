"""Follows non-finite output elements back through a program, to the operation that made them.

Read it in this order:

    events      the tags on the elements that are being followed, and what happened to each
    backward    carries tags from a block's outputs to its inputs, and notes each possible origin
    dataflow    carries tags through one operation
    loops       carries tags through a loop
    skipping    avoids stepping through most of its iterations
    decisions   starts a search where a non-finite value became a condition, an index or an error
"""
