"""Plan and emit each family of kernels.

A family's `plan` makes every decision, and may decline with a reason. A kernel's `emit` decides
nothing.
"""
