"""Composites of the public operations that two or more front ends need. They run inside a trace, and are not public.

It may import `api/` and the layers below that, and no front end.
"""
