"""One Hopper kernel for a step of lone tokens, in Gluon. `kernel.py` is the way in."""
