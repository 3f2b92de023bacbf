"""CP whose factors no process holds: the objects that the loop is handed for blocks of rows.

A factor lies in scratch space in *blocks* (``engine/blocks.py``), and the data in *parts*. To
update a factor, each block sends each part the rows that it touches, each part sends each block its
sums, and each block is solved. Tasks leave all that for one another in scratch space, so a lost
worker takes nothing with it, and only Gram matrices pass through the scheduler and the caller.
"""
