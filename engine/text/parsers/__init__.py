"""Reasoning and tool calls: how each model writes them, their grammars, and their parser."""
