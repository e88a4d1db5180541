"""Questions about a graph that passes, the partitioner and the planners must all answer alike."""
