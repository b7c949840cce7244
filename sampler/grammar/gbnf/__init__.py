"""From llama.cpp's GBNF to Lark that allows exactly the same texts."""
