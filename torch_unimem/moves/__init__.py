"""The Python half of a move: sharing by name, and who else holds a source's bytes."""
