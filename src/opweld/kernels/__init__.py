"""Plan and emit the kernels. Each entry imports only from those above it.

    common.py      `Declined`, and the size of a task
    codegen/       formulas to vector code
    loopnest/      the generic kernel: a loop nest around any formula
    reorder/       layout changes
    context.py     what planners are given: where values lie, and temporaries
    region.py      the ops to plan, and the composition of their formulas
    generic.py     plans pointwise ops, reductions, norms and pooling as loop nests
    views.py       plans views and concatenation
    epilogue.py    post-ops on a result that is still in registers
    microkernel/   the batch-reduce GEMM micro-kernel and its dot-product instructions
    gemm/          matrix products, and the weight formats
    conv/          convolution: implicit GEMM, Winograd, depthwise, transposed
    attention/     flash attention
    sequential/    scatter, cumulative sums, RNNs, top-k, sorting, searching and selection
    dispatch.py    tries the planners in order

A planner (`plan_*`) returns kernels, or None for ops of another family, or raises `Declined` with a
reason. A kernel is a frozen dataclass, and the code that `emit` traces depends on its fields alone.
"""
