"""Describes the machine: engines, pages, NUMA nodes and GPU links."""
