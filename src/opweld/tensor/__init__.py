"""Describe data: sizes, number types, layouts and the memory that holds them."""
