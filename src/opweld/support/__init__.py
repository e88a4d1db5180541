"""Pieces of the standard library, made safe to fork around."""
