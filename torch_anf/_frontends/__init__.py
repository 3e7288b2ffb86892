"""The front ends, each of which turns one kind of program into a recording."""
