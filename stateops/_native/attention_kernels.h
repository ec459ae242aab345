// The tasks of `attention.h`. `vectors.h` includes this file once for each instruction set.

// clang-format off
#include "lanes.h"
#include "product.h"
#include "attention_few.h"
#include "attention_many.h"
#include "attention_backward.h"
// clang-format on
