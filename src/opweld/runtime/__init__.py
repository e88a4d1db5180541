"""Link and run machine code: the calling convention, the executable, the arena and the threads."""
