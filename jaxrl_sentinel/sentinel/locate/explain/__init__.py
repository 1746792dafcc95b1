"""Each module here adds one finding to a diagnosis, after the search has ended.

remedies     the likely cause, and what to do about it
routines     the same, in terms of the JAX function that the user called
growth       how fast a loop's carry grew before it overflowed
probes       the probes before and after the fault
fusion       the operations that fail only when they are compiled together
precision    whether more precision removes the fault
"""
