// The headers of every CPU graph, to be precompiled once. See building.py.

// With this defined, Inductor's header brings in most of ATen, which graphs do not use.
#undef TORCH_INDUCTOR_PRECOMPILE_HEADERS

#include <torch/csrc/inductor/cpp_wrapper/cpu.h>

#include <torch/csrc/inductor/cpp_prefix.h>

#include <sstream>
