"""From logits to tokens and logprobs, with the same bits on every device."""
