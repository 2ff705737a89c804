"""The code that runs in the measuring processes.

They load this folder as a package of its own, and it imports nothing of torch_unimem, so a stock
path is measured in a process that the backend has never touched.
"""
