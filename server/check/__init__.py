"""`isotoken check`: is an OpenAI-compatible server, ours or anyone's, reproducible?"""
