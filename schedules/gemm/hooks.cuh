// What every GEMM main loop shares. The generated part of a kernel is a handful of lambdas that
// fill these hooks: the tiles, their steps, the operands, and the epilogue.
//
// `epilogue(batch, m, n)` starts the loads that it needs and returns `finish(sums)`, which
// computes and stores. sums[p][u][i] is product p at row m + 4 * u and column 8 * n + i, so that
// whatever the main loop, the epilogue is pointwise code on 16-byte vectors. Each eight
// neighbouring threads call it together, for the same rows and an aligned run of 64 columns.

#pragma once

#include "cuda/reduce.cuh"
#include "gemm/beside.cuh"
#include "gemm/grouped.cuh"
#include "gemm/operands.cuh"
#include "gemm/tiles.cuh"
