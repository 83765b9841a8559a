"""What crosses machines. Standard library only, Python 3.9 or newer."""
