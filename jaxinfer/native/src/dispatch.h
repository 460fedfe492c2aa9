// Chooses an instruction set at run time.
#pragma once

#include "tasks.h"

namespace jaxinfer {

// The name of the rank-th best instruction set that this CPU has, or null past the last.
const char* supported_instruction_set(int rank);

// Returns false if this CPU lacks it. One must be chosen before any kernel runs.
bool use_instruction_set(const char* name);

const InstructionSet& instruction_set();

}  // namespace jaxinfer
