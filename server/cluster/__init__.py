"""Replicas on Ray Serve. Only `app.py` and `head.py` import Ray, which is an extra.

A front door runs the usual routes, and so draws the seeds. Each prompt then goes to a replica.
If that is lost, another is given the same request, and the door drops what it has already sent.
"""
