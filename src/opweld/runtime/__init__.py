"""Run machine code: the calling convention, the thread pool and the arena."""
