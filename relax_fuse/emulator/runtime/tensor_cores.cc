// ldmatrix, stmatrix, mma.sync and wgmma, with the fragment and descriptor layouts of the PTX ISA.
#include "machine.h"

namespace emu {

// One wgmma of a warpgroup. It reads its operands and writes its result when first waited for.
struct Wgmma {
  Block* block;
  WgmmaOperand a, b;
  bool accumulate;
  u32 n;
  u32 issued = 0;
  bool done = false;
  std::shared_ptr<const Accumulators> accumulators[kWarpgroup];
  u32 a_registers[kWarpgroup][4];
  Waiters waiters;
};

namespace {

constexpr u32 kWgmmaRows = 64, kMaxColumns = 256;
constexpr u32 kDepthBytes = 32;  // Each instruction takes this much of K, whatever the type.

u32 bytes_of(Format format) {
  return format == Format::tf32 ? 4 : format == Format::f16 || format == Format::bf16 ? 2 : 1;
}

// Calls visit(i, value) for the elements that are packed in `bytes` bytes.
template <class Visit>
void unpack(Format format, const void* packed, u32 bytes, Visit visit) {
  const u32 size = bytes_of(format);
  for (u32 i = 0; i * size < bytes; ++i) {
    const u8* at = static_cast<const u8*>(packed) + i * size;
    u32 bits = 0;
    for (u32 byte = 0; byte < size; ++byte) bits |= u32(at[byte]) << 8 * byte;
    visit(i, decode(format, bits));
  }
}

// Register r of a lane holds four bytes of row lane / 4 + 8 * (r % 2) of a 16-row A fragment.
template <class Visit>
void unpack_a_fragment(Format format, const u32* registers, u32 count, u32 lane, Visit visit) {
  for (u32 r = 0; r < count; ++r) {
    const u32 k = (lane % 4 * 4 + r / 2 * 16) / bytes_of(format);
    unpack(format, registers + r, 4,
           [&](u32 i, float x) { visit(lane / 4 + r % 2 * 8, k + i, x); });
  }
}

// The terms of one instruction add up to an integer that a float holds exactly.
void accumulate(Format format, float* accumulator, float sum, bool keeps) {
  if (format != Format::s8) {
    *accumulator = keeps ? *accumulator + sum : sum;
    return;
  }
  u32 bits = 0;
  if (keeps) __builtin_memcpy(&bits, accumulator, 4);
  bits += u32(s32(sum));
  __builtin_memcpy(accumulator, &bits, 4);
}

void require_full_warp(u64 lanes, const char* name) {
  if (lanes != 0xffffffff) fault("%s needs all 32 lanes of a warp of 32", name);
}

// ---- ldmatrix and stmatrix

struct MatrixMove {
  u32 address;
  u32* registers;
  int count;
  bool transposed;
};

// Lanes 8m to 8m + 7 give the rows of matrix m. Each lane has two neighbours of each matrix.
template <bool kStore>
void move_matrices(Warp& warp, u64 lanes) {
  require_full_warp(lanes, kStore ? "stmatrix" : "ldmatrix");
  const MatrixMove& move = operands_of<MatrixMove>(warp, 0);
  Thread* const running = machine.thread;
  for (int m = 0; m < move.count; ++m) {
    u16 matrix[8][8];
    auto element = [&](u32 lane, u32 half) -> u16& {
      const u32 row = lane / 4, column = lane % 4 * 2 + half;
      return move.transposed ? matrix[column][row] : matrix[row][column];
    };
    auto register_of = [&](u32 lane) -> u32& {
      return operands_of<MatrixMove>(warp, lane).registers[m];
    };
    for (u32 lane = 0; kStore && lane < 32; ++lane)
      element(lane, 0) = register_of(lane), element(lane, 1) = register_of(lane) >> 16;
    for (u32 row = 0; row < 8; ++row) {
      machine.thread = &warp.lanes[8 * m + row];  // The access is that lane's, and is no polling.
      machine.thread->polled_address = 0;
      const u32 address = operands_of<MatrixMove>(warp, 8 * m + row).address;
      if (kStore) store(Space::shared, address, matrix[row], 16);
      else load(Space::shared, address, matrix[row], 16);
    }
    for (u32 lane = 0; !kStore && lane < 32; ++lane)
      register_of(lane) = element(lane, 0) | u32(element(lane, 1)) << 16;
  }
  machine.thread = running;
  resume_lanes(warp, lanes);
}

// ---- mma.sync

struct Mma {
  Format a_format, b_format;
  u32 k;
  const u32 *a, *b;
  float* accumulator;
};

void multiply_in_warp(Warp& warp, u64 lanes) {
  require_full_warp(lanes, "mma.sync");
  float a[16][kDepthBytes], b[8][kDepthBytes];
  for (u32 lane = 0; lane < 32; ++lane) {
    const Mma& own = operands_of<Mma>(warp, lane);
    const u32 size = bytes_of(own.a_format), b_registers = own.k * size / 16;
    unpack_a_fragment(own.a_format, own.a, 2 * b_registers, lane,
                      [&](u32 row, u32 k, float x) { a[row][k] = x; });
    for (u32 r = 0; r < b_registers; ++r)
      unpack(own.b_format, own.b + r, 4,
             [&](u32 i, float x) { b[lane / 4][(lane % 4 * 4 + r * 16) / size + i] = x; });
  }
  for (u32 lane = 0; lane < 32; ++lane) {
    const Mma& own = operands_of<Mma>(warp, lane);
    for (u32 r = 0; r < 4; ++r) {
      float sum = 0;
      for (u32 k = 0; k < own.k; ++k)
        sum += a[lane / 4 + r / 2 * 8][k] * b[lane % 4 * 2 + r % 2][k];
      accumulate(own.a_format, own.accumulator + r, sum, true);
    }
  }
  resume_lanes(warp, lanes);
}

// ---- wgmma

// Calls visit(shared offset, mn, k) for each 16 bytes of an operand with `extent` rows or columns.
// They run along K from there, or along M or N if the operand is transposed.
template <class Visit>
void for_each_chunk(const WgmmaOperand& operand, u32 extent, Visit visit) {
  auto field = [&](int shift) { return u32(operand.descriptor >> shift & 0x3fff) << 4; };
  const u32 start = field(0), leading = field(16), stride = field(32);
  const u32 mode = operand.descriptor >> 62, span = mode ? 256 >> mode : 0;
  const u32 row_bytes = span ? span : 16, per_chunk = 16 / bytes_of(operand.format);
  if (operand.descriptor >> 49 & 7) unsupported("a matrix descriptor with a base offset");
  auto at = [&](u32 offset) { return swizzled(start + offset, span); };
  if (!operand.transposed) {
    for (u32 mn = 0; mn < extent; ++mn)
      for (u32 half = 0; half < 2; ++half)
        visit(at(mn / 8 * stride + mn % 8 * row_bytes + half * (span ? 16 : leading)), mn,
              half * per_chunk);
    return;
  }
  const u32 mn_step = span ? leading : stride, k_step = span ? stride : leading;
  for (u32 k = 0; k < 2 * per_chunk; ++k)
    for (u32 mn = 0, byte = 0; mn < extent; mn += per_chunk, byte += 16)
      visit(at(byte / row_bytes * mn_step + byte % row_bytes + k / 8 * k_step + k % 8 * row_bytes),
            mn, k);
}

void hold_operand(Block& block, const WgmmaOperand& operand, u32 extent) {
  for_each_chunk(operand, extent, [&](u32 offset, u32, u32) {
    begin_async_access({&block, offset}, 16, false, true);
  });
}

void read_operand(Block& block, const WgmmaOperand& operand, u32 extent, float (*to)[kMaxColumns]) {
  for_each_chunk(operand, extent, [&](u32 offset, u32 mn, u32 k) {
    unpack(operand.format, block.shared->bytes + offset, 16, [&](u32 i, float x) {
      (operand.transposed ? to[k][mn + i] : to[k + i][mn]) = x;
    });
    end_async_access({&block, offset}, 16, false);
  });
}

void execute(Wgmma& op) {
  static float a[kDepthBytes][kMaxColumns], b[kDepthBytes][kMaxColumns];
  read_operand(*op.block, op.b, op.n, b);
  if (!op.a.registers) read_operand(*op.block, op.a, kWgmmaRows, a);
  for (u32 t = 0; op.a.registers && t < kWarpgroup; ++t)
    unpack_a_fragment(op.a.format, op.a_registers[t], 4, t % 32,
                      [&](u32 row, u32 k, float x) { a[k][t / 32 * 16 + row] = x; });
  const u32 depth = kDepthBytes / bytes_of(op.a.format);
  const float scale = op.a.scale * op.b.scale;
  for (u32 row = 0; row < kWgmmaRows; ++row) {
    for (u32 column = 0; column < op.n; column += 8) {
      float sums[8] = {};
      for (u32 k = 0; k < depth; ++k)
        for (u32 i = 0; i < 8; ++i) sums[i] += a[k][row] * b[k][column + i];
      for (u32 i = 0; i < 8; ++i) {
        const Accumulators& owner = *op.accumulators[row / 16 * 32 + row % 8 * 4 + i / 2];
        float* d = owner.registers[column / 2 + row / 8 % 2 * 2 + i % 2];
        accumulate(op.a.format, d, scale * sums[i], op.accumulate);
      }
    }
  }
  op.done = true;
}

bool same_operand(const WgmmaOperand& x, const WgmmaOperand& y) {
  return x.descriptor == y.descriptor && x.format == y.format && x.transposed == y.transposed;
}

// The first thread to come to a wgmma starts it; the other 127 must bring the same operands.
std::shared_ptr<Wgmma> join(const WgmmaOperand& a, const WgmmaOperand& b, bool accumulate, u32 n) {
  Block& block = *machine.thread->block;
  Warpgroup& group = block.warpgroups[machine.thread->rank / kWarpgroup];
  const u64 position = async_state().wgmmas.issued() - group.gathered;
  if (position == group.gathering.size()) {
    if (!a.registers) hold_operand(block, a, kWgmmaRows);
    hold_operand(block, b, n);
    group.gathering.push_back(std::make_shared<Wgmma>(Wgmma{&block, a, b, accumulate, n}));
  }
  std::shared_ptr<Wgmma> op = group.gathering[position];
  if (!same_operand(op->a, a) || !same_operand(op->b, b) || op->n != n ||
      op->accumulate != accumulate)
    fault("the threads of a warpgroup give one wgmma different operands");
  if (++op->issued == kWarpgroup) {
    group.gathering.pop_front();
    ++group.gathered;
    wake(op->waiters, false);
  }
  return op;
}

}  // namespace

bool Accumulators::overlap(u64 address, u64 bytes) const {
  if (address >= high || address + bytes <= low) return false;
  return std::any_of(registers.begin(), registers.end(), [&](float* r) {
    return address < u64(r + 1) && u64(r) < address + bytes;
  });
}

void check_register_access(u64 address, u64 bytes, bool write) {
  AsyncState& state = *machine.thread->async;
  for (const auto& accumulators : state.accumulating)
    if (accumulators->overlap(address, bytes))
      fault("%s of an accumulator while a wgmma to it is in flight (wgmma.wait_group is missing)",
            write ? "write" : "read");
  if (write && state.wgmma_fenced && state.last_accumulators &&
      state.last_accumulators->overlap(address, bytes))
    state.wgmma_fenced = false;
}

void load_matrices(u32 address, u32* registers, int count, bool transposed) {
  MatrixMove move{address, registers, count, transposed};
  converge(~0ull, "ldmatrix", move_matrices<false>, &move);
}

void store_matrices(u32 address, u32* registers, int count, bool transposed) {
  MatrixMove move{address, registers, count, transposed};
  converge(~0ull, "stmatrix", move_matrices<true>, &move);
}

void mma(Format a_format, Format b_format, int k, const u32* a, const u32* b, float* accumulator) {
  Mma operands{a_format, b_format, u32(k), a, b, accumulator};
  converge(~0ull, "mma.sync", multiply_in_warp, &operands);
}

void wgmma_fence() {
  AsyncState& state = async_state();
  state.wgmma_fenced = true;
  state.last_accumulators = nullptr;
}

void wgmma(const WgmmaOperand& a, const WgmmaOperand& b, bool accumulate, int n, ...) {
  AsyncState& state = async_state();
  if (!state.wgmma_fenced)
    fault("wgmma.fence is missing before the first wgmma, or after a write to its accumulators");
  auto accumulators = std::make_shared<Accumulators>();
  accumulators->registers.resize(n / 2);
  va_list pointers;
  va_start(pointers, n);
  for (float*& pointer : accumulators->registers) pointer = va_arg(pointers, float*);
  va_end(pointers);
  const auto range =
      std::minmax_element(accumulators->registers.begin(), accumulators->registers.end());
  accumulators->low = u64(*range.first);
  accumulators->high = u64(*range.second + 1);
  state.accumulating.push_back(state.last_accumulators = accumulators);

  const std::shared_ptr<Wgmma> op = join(a, b, accumulate, n);
  const u32 t = machine.thread->rank % kWarpgroup;
  op->accumulators[t] = accumulators;
  if (a.registers) std::copy_n(a.registers, 4, op->a_registers[t]);
  state.wgmmas.operations.push_back([op, &state] {
    if (op->issued < kWarpgroup)
      wait_in(op->waiters, "a wgmma that not all its warpgroup has issued");
    if (!op->done) execute(*op);
    state.accumulating.pop_front();
  });
}

void wgmma_commit() { async_state().wgmmas.commit(); }
void wgmma_wait(u32 groups_left) { async_state().wgmmas.wait(groups_left); }

}  // namespace emu
