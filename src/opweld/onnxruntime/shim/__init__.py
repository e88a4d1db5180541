"""`install` puts this folder on `sys.path`, which a child of `multiprocessing` inherits."""
