"""Matrix products (GEMM), and any contraction that can be viewed as one.

Planning a contraction takes these steps, a file each:

    spec.py            says what is summed, as indices into the operands A and B
    prologue.py        finds each operand: floats, or quantised codes with their scales
    formats/           a weight format takes the operands, and so decides the arithmetic
    pack_a.py          A is read where it lies, unless it needs padding or another type
    blocking.py        chooses the register tile, the cache blocks and the tasks
    pack_b.py          B is packed into panels, once if it is constant
    kernel.py          the loop nest around the micro-kernel, with the epilogue

`plan.py` runs these steps, and `matmul.py` describes a MatMul op to it.
"""
