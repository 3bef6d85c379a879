// The shortcut is compiled as one unit, since each of its files takes longer over torch's headers
// than over its own code.
#include "bindings/shortcut_module.cpp"
// Python.h must come first.
#include "shortcut/any_shape.cpp"
#include "shortcut/backward.cpp"
#include "shortcut/kernel.cpp"
#include "shortcut/launches.cpp"
#include "shortcut/namesakes.cpp"
#include "shortcut/quick_covers.cpp"
#include "shortcut/triton.cpp"
#include "shortcut/twins.cpp"
#include "shortcut/whole_vectors.cpp"
