"""A small compiler from scalar Python to vector code, with one env in each lane of a CPU's vectors.

`program` records arithmetic and control flow, and `functions` adds mathematics to it. `tables` lets
a loop look things up, and `arrays` lets NumPy code be traced. `codegen` writes a program as LLVM's
text, and `kernel` compiles that and runs it on threads. None of it knows of MuJoCo.
"""
