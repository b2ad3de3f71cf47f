"""Operator scope: which operators to keep at each check, and which rows of a large one."""
