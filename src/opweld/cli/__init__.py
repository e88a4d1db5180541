"""The `opweld` command."""
