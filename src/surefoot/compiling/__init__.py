"""Turning an agent's functions into graphs, and holding those to what eager code would do.

A function is first tried (`trial`), which shows the Python values that it reads (`watching`) and
the tensors that it writes (`journal`). Its graph (`tracing`, `graphs`) holds no tensor's values
(`leaks`), is used while a guard finds those Python values unchanged (`guards`), and is compared
with the function now and then (`audit`). On a CPU, its code is kept for later processes
(`cpu.libraries`), and can be built beside eager calls (`cpu.background`).
"""
