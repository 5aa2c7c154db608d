"""What two or more front ends need, above all composites of the public operations. None of it is public.

It may import `api/` and the layers below that, and no front end.
"""
