// cp.async, st.async, and the bulk and tensor copies of the TMA unit.
#include "machine.h"

namespace emu {
namespace {

constexpr u32 kMaxRank = 5;
constexpr u32 kChunk = 16;  // Swizzling moves pieces of this many bytes.
constexpr u32 kTensorMapTag = 0x70616d74;

// What the emulator keeps in the 128 opaque bytes of a CUtensorMap.
struct TensorMap {
  u32 tag, rank, element_bytes, swizzle_span;
  u64 base;
  u64 extents[kMaxRank], strides[kMaxRank];
  u16 box[kMaxRank];
  bool plain;  // No interleaving, element strides or NaN fill.
};
static_assert(sizeof(TensorMap) <= 128);

// A run of bytes of a tile: where it is in shared memory, and how much of it is in the tensor.
struct Piece {
  u32 shared, bytes;
  u64 global;
  u32 valid;
};
using Pieces = std::vector<Piece>;

// Returns the driver's objection, if it has one.
std::string fill_tensor_map(TensorMap& map, const Packed* given, int count) {
  constexpr s32 kDataTypeIndex = 5, kRawStringIndex = 8;
  const s64 rank = given[2].value;
  if (rank < 1 || rank > kMaxRank) return format("the rank is %lld, not 1 to 5", rank);
  if (count != 4 * rank + 7 && count != 4 * rank + 8)
    return format("%d arguments do not fit rank %lld", count, rank);
  if (given[1].type == kDataTypeIndex) {
    map.element_bytes = (given[1].value >> 8 & 255) / 8;
  } else if (given[1].type == kRawStringIndex) {
    const std::map<std::string, u32> sizes{
        {"int8", 1},    {"uint8", 1},   {"float8_e4m3fn", 1}, {"float8_e5m2", 1}, {"uint16", 2},
        {"float16", 2}, {"bfloat16", 2}, {"int32", 4},        {"uint32", 4},      {"float32", 4},
        {"int64", 8},   {"uint64", 8},  {"float64", 8}};
    const auto found = sizes.find(reinterpret_cast<const char*>(given[1].value));
    if (found != sizes.end()) map.element_bytes = found->second;
  }
  if (!map.element_bytes) return "the data type is not supported";
  map.rank = rank;
  map.base = given[3].value;
  if (map.base % 16) return "the tensor's address is no multiple of 16";
  const Packed *extents = given + 4, *strides = extents + rank, *box = strides + rank - 1;
  const Packed *steps = box + rank, *options = steps + rank;
  const s64 interleave = options[0].value, swizzle = options[1].value;
  const s64 promotion = options[2].value, fill = options[3].value;
  if (u64(interleave) > 2 || u64(swizzle) > 3 || u64(promotion) > 3 || u64(fill) > 1)
    return "the interleave, swizzle, L2 promotion or fill mode is not valid";
  map.plain = !interleave && !fill;
  for (int i = 0; i < rank; ++i) {
    map.extents[i] = extents[i].value;
    map.strides[i] = i ? strides[i - 1].value : map.element_bytes;
    map.box[i] = box[i].value;
    map.plain &= steps[i].value == 1;
    if (map.extents[i] < 1 || map.extents[i] > 1ull << 32)
      return format("extent %d is %lld, not 1 to 2^32", i, extents[i].value);
    if (i && (map.strides[i] % 16 || map.strides[i] >= 1ull << 40))
      return format("stride %d is %lld bytes, not a multiple of 16 below 2^40", i, map.strides[i]);
    if (box[i].value < 1 || box[i].value > 256)
      return format("box extent %d is %lld, not 1 to 256", i, box[i].value);
    if (steps[i].value < 1 || steps[i].value > (i ? 8 : 1))
      return format("element stride %d is %lld", i, steps[i].value);
  }
  const u32 row = map.box[0] * map.element_bytes;
  map.swizzle_span = swizzle ? kChunk << swizzle : 0;
  if (row % 16) return format("a row of the box has %u bytes, no multiple of 16", row);
  if (swizzle && row > map.swizzle_span)
    return format("a row of the box has %u bytes, more than the swizzle's %u", row,
                  map.swizzle_span);
  map.tag = kTensorMapTag;
  return "";
}

TensorMap read_tensor_map(u64 address, int rank) {
  check_aligned(address, 64, "tensor map");
  if (address - machine.stack >= kStackBytes) check_global(address, sizeof(TensorMap), false);
  TensorMap map;
  memcpy(&map, reinterpret_cast<const void*>(address), sizeof map);
  if (map.tag != kTensorMapTag) fault("a tensor copy's operand is not an encoded tensor map");
  if (map.rank != u32(rank)) fault("a %dd tensor copy uses a map of rank %u", rank, map.rank);
  if (!map.plain) unsupported("tensor maps with interleaving, element strides or NaN fill");
  if (map.swizzle_span && map.box[0] * map.element_bytes != map.swizzle_span)
    unsupported("a swizzled box whose rows are shorter than the swizzle");
  return map;
}

Pieces tile_pieces(const TensorMap& map, const s32* corner, u32 shared) {
  check_aligned(shared, 128, "shared address of a tensor copy");
  const s64 first = s64(corner[0]) * map.element_bytes, end = map.extents[0] * map.element_bytes;
  if (first % kChunk)
    fault("misaligned tensor copy: its innermost coordinate, %d, is no multiple of 16 bytes",
          corner[0]);
  u64 rows = 1;
  for (u32 i = 1; i < map.rank; ++i) rows *= map.box[i];
  check_shared_bounds(shared, rows * map.box[0] * map.element_bytes, true);
  Pieces pieces;
  for (u64 row = 0; row < rows; ++row) {
    u64 global = map.base, rest = row;
    bool inside = true;
    for (u32 i = 1; i < map.rank; rest /= map.box[i++]) {
      const s64 coordinate = corner[i] + s64(rest % map.box[i]);
      inside &= u64(coordinate) < map.extents[i];
      global += coordinate * map.strides[i];
    }
    for (s64 at = first; at < first + map.box[0] * map.element_bytes;
         at += kChunk, shared += kChunk) {
      const u32 valid = inside && at >= 0 ? std::clamp<s64>(end - at, 0, kChunk) : 0;
      pieces.push_back({swizzled(shared, map.swizzle_span), kChunk, global + at, valid});
    }
  }
  return pieces;
}

Piece bulk_piece(u32 shared, u64 global, u32 bytes) {
  check_aligned(shared, kChunk, "shared address of a bulk copy");
  check_aligned(global, kChunk, "global address of a bulk copy");
  check_aligned(bytes, kChunk, "size of a bulk copy");
  return {shared, bytes, global, bytes};
}

void begin_load(Block& block, const Piece& piece) {
  if (piece.valid) check_global(piece.global, piece.valid, false);
  begin_async_access({&block, piece.shared}, piece.bytes, true, false);
}

void finish_load(Block& block, const Piece& piece) {
  u8* to = block.shared->bytes + piece.shared;
  std::copy_n(reinterpret_cast<const u8*>(piece.global), piece.valid, to);
  std::fill(to + piece.valid, to + piece.bytes, 0);
  end_async_access({&block, piece.shared}, piece.bytes, true);
}

void start_load(Block& block, const Pieces& pieces, u32 barrier_offset) {
  MBarrier& barrier = find_mbarrier({&block, barrier_offset});
  for (const Piece& piece : pieces) begin_load(block, piece);
  start_transfer({&block, &barrier, true, [&block, &barrier, pieces] {
    u32 bytes = 0;
    for (const Piece& piece : pieces) finish_load(block, piece), bytes += piece.bytes;
    complete_bytes(barrier, bytes);
  }});
}

// A multicast writes the same offsets, and signals the same barrier, in each block of its mask.
void start_loads(SharedPlace to, const Pieces& pieces, u32 barrier_address, int blocks) {
  const SharedPlace barrier = locate(Space::cluster, barrier_address);
  if (blocks < 0) {
    if (barrier.block != to.block) fault("a bulk copy and its mbarrier are in different blocks");
    return start_load(*to.block, pieces, barrier.offset);
  }
  if (blocks == 0 || blocks >> volume(machine.cluster))
    fault("the multicast mask 0x%x does not fit a cluster of %llu", blocks,
          volume(machine.cluster));
  for_each_lane(blocks, [&](u32 rank) {
    start_load(*locate(Space::cluster, rank << kRankShift).block, pieces, barrier.offset);
  });
}

void start_store(Block& block, const Pieces& pieces) {
  for (const Piece& piece : pieces) {
    if (!piece.valid) continue;
    check_global(piece.global, piece.valid, true);
    begin_async_access({&block, piece.shared}, piece.valid, false, true);
  }
  async_state().bulk_stores.push([&block, pieces] {
    for (const Piece& piece : pieces) {
      std::copy_n(block.shared->bytes + piece.shared, piece.valid,
                  reinterpret_cast<u8*>(piece.global));
      end_async_access({&block, piece.shared}, piece.valid, false);
    }
  });
}

}  // namespace

void CommitQueue::push(std::function<void()> operation) {
  operations.push_back(std::move(operation));
  if (!machine.second_run) complete_up_to(issued());
}

void CommitQueue::complete_up_to(u64 end) {
  for (; completed < end; ++completed) {
    operations.front()();
    operations.pop_front();
  }
}

void CommitQueue::wait(u32 groups_left) {
  for (; group_ends.size() > groups_left; group_ends.pop_front())
    complete_up_to(group_ends.front());
}

void start_transfer(Transfer transfer) {
  if (machine.second_run) machine.transfers.push_back(std::move(transfer));
  else transfer.land();
}

// The pattern follows the address itself: bits 4 and up are flipped by bits 7 and up.
u32 swizzled(u32 address, u32 span) {
  return span ? address ^ (address >> 3 & (span - kChunk)) : address;
}

int encode_tensor_map(const void* arguments, int count) {
  const Packed* given = static_cast<const Packed*>(arguments);
  TensorMap map{};
  const std::string objection =
      count < 4 ? "too few arguments" : fill_tensor_map(map, given, count);
  if (!objection.empty()) return raise_fault("cuTensorMapEncodeTiled: " + objection);
  memcpy(reinterpret_cast<void*>(given[0].value), &map, sizeof map);
  return 0;
}

void copy_async(u32 to, u64 from, u32 bytes, u32 source_bytes) {
  if (source_bytes > bytes)
    fault("cp.async of %u bytes has a source size of %u", bytes, source_bytes);
  const SharedPlace place = locate(Space::shared, to);
  check_aligned(place.offset, bytes, "shared address of cp.async");
  check_aligned(from, bytes, "global address of cp.async");
  const Piece piece{place.offset, bytes, from, source_bytes};
  begin_load(*place.block, piece);
  async_state().copies.push([place, piece] { finish_load(*place.block, piece); });
}

void copy_async_commit() { async_state().copies.commit(); }
void copy_async_wait(u32 groups_left) { async_state().copies.wait(groups_left); }

void copy_async_arrive(u32 address, bool increment) {
  const SharedPlace place = locate(Space::shared, address);
  MBarrier& barrier = find_mbarrier(place);
  CommitQueue& copies = async_state().copies;
  barrier.pending += increment;
  start_transfer({place.block, &barrier, false, [&barrier, &copies, end = copies.issued()] {
    copies.complete_up_to(end);
    arrive(barrier, 1);
  }});
}

void store_async(u32 to, u64 word, u32 barrier_address) {
  const SharedPlace place = locate(Space::cluster, to);
  const SharedPlace signalled = locate(Space::cluster, barrier_address);
  if (signalled.block != place.block) fault("st.async and its mbarrier are in different blocks");
  check_aligned(place.offset, sizeof word, "shared address of st.async");
  MBarrier& barrier = find_mbarrier(signalled);
  begin_async_access(place, sizeof word, true, false);
  start_transfer({place.block, &barrier, true, [place, word, &barrier] {
    memcpy(place.block->shared->bytes + place.offset, &word, sizeof word);
    end_async_access(place, sizeof word, true);
    complete_bytes(barrier, sizeof word);
  }});
}

void tensor_load(u32 to, u64 map, int rank, const s32* corner, u32 barrier, int blocks) {
  const SharedPlace place = locate(Space::cluster, to);
  start_loads(place, tile_pieces(read_tensor_map(map, rank), corner, place.offset), barrier,
              blocks);
}

void tensor_store(u64 map, int rank, const s32* corner, u32 from) {
  const SharedPlace place = locate(Space::shared, from);
  if (*std::min_element(corner, corner + rank) < 0)
    fault("a tensor store has a negative coordinate");
  start_store(*place.block, tile_pieces(read_tensor_map(map, rank), corner, place.offset));
}

void bulk_load(u32 to, u64 from, u32 bytes, u32 barrier, int blocks) {
  const SharedPlace place = locate(Space::cluster, to);
  start_loads(place, {bulk_piece(place.offset, from, bytes)}, barrier, blocks);
}

void bulk_store(u64 to, u32 from, u32 bytes) {
  const SharedPlace place = locate(Space::shared, from);
  start_store(*place.block, {bulk_piece(place.offset, to, bytes)});
}

void bulk_commit() { async_state().bulk_stores.commit(); }
void bulk_wait(u32 groups_left) { async_state().bulk_stores.wait(groups_left); }

}  // namespace emu
