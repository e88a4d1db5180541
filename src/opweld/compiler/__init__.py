"""The public life cycle, and the one ordered list of passes."""
