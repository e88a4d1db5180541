"""Small pieces that know nothing of graphs: safe to fork around, and to interrupt."""
