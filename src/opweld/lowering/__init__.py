"""Lower a graph to a list of kernels over buffers: propagate layouts, partition, and plan."""
