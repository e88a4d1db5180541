"""The JIT reorder: move a tensor from one layout and number type to another.

boxes.py        matches the two layouts into boxes, which are plain loop nests
tiling.py       cuts a box into register tiles and cache blocks
shuffles.py     transposes a tile in registers
convert.py      casts, scales and saturates its elements
kernel.py       the kernel that moves a box
plan.py         from two layouts to kernels
int4.py         packs and unpacks 4-bit values
standalone.py   a reorder outside any program, on the caller's memory
"""
