"""Runs torch's own test databases on the device and compares the results with the CPU's."""
