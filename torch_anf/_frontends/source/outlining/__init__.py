"""Local fallback: Python runs the statements that cannot be compiled, and compiled code the rest.

A function that cannot be compiled whole is called through its *driver* (driver.py), a copy that
CPython runs. Before each statement, the driver offers the rest of the work to an *outlined run*
(runs.py): consecutive statements, compiled as a program of their own, which read and write the
driver's variables. At first the whole body is one run. When a run is refused, the statement that
is to blame is left to Python: the statements before and after it, and each block inside it, become
runs, and the functions that it calls are given drivers in turn (outliner.py).
"""
