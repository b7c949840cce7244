"""The step loop and all that it drives: scheduling, the model, decoding tasks and text."""
