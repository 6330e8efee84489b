"""Back end `cuda`: torch for memory, Triton for the work. Only `driver` and `formats` import neither.

    work                     a few rows, from a graph             many rows
    matmuls (`linear`)       `matvec`: no weight is rounded       `matmul`: int8, or float16 for float weights
    Gated DeltaNet           `delta`: one row after another       `scan`: chunks on tensor cores
    `attention`, `indexer`   the keys are split 64 ways           64 queries to a program
    `experts`                only the chosen ones are read        rows are grouped by expert

`formats` draws the weights' layout, `repack` writes it, and `unpack` reads it. `backend` records the
launches, and `device` makes them.
"""
