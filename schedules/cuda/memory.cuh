// Wide accesses to global memory.

#pragma once

#include "cuda/scalar.cuh"

namespace rf {

// Count elements as the words of one aligned access.
template <class T, int Count> struct alignas(sizeof(T) * Count) Packed {
  static constexpr int kBytes = sizeof(T) * Count;
  using Word = typename Unsigned<sizeof(T) == 8 ? 8 : kBytes < 4 ? kBytes : 4>::type;
  static constexpr int kPerWord = sizeof(Word) / sizeof(T);
  Word words[Count / kPerWord];

  RF_INLINE static Packed of(const T* values) {
    Packed packed = {};
    RF_EACH(i, Count)
      packed.words[i / kPerWord] |= Word(to_bits(values[i])) << i % kPerWord * 8 * sizeof(T);
    return packed;
  }
  RF_INLINE void unpack(T* values) const {
    RF_EACH(i, Count)
      values[i] = from_bits<T>(Bits<T>(words[i / kPerWord] >> i % kPerWord * 8 * sizeof(T)));
  }
};

// Moves Count consecutive elements, Width at a time.
template <int Count, int Width, class T>
RF_INLINE void load(T* values, const T* from, bool mask = true) {
  RF_EACH(i, Count / Width) {
    Packed<T, Width> packed = {};
    if (mask) packed = reinterpret_cast<const Packed<T, Width>*>(from)[i];
    packed.unpack(values + i * Width);
  }
}
// As `load`, for what is not read again: it is the first to leave the caches.
template <int Count, int Width, class T>
RF_INLINE void load_once(T* values, const T* from, bool mask = true) {
  if constexpr (Width * sizeof(T) < 16 || sizeof(T) == 8 || __CUDA_ARCH__ < 800)
    load<Count, Width>(values, from, mask);
  else
    RF_EACH(i, Count / Width) {
      Packed<T, Width> packed = {};
      auto& to = packed.words;
      // Being volatile keeps it behind the wait for the previous kernel.
      if (mask)
        asm volatile("ld.global.cs.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                     : "l"(from + i * Width));
      packed.unpack(values + i * Width);
    }
}
template <int Count, int Width, class T> RF_INLINE void store(T* to, const T* values) {
  RF_EACH(i, Count / Width)
    reinterpret_cast<Packed<T, Width>*>(to)[i] = Packed<T, Width>::of(values + i * Width);
}

// As `store`, adding atomically.
template <int Count, int Width> RF_INLINE void add_to(f32* to, const f32* values) {
  if constexpr (Width == 4 && __CUDA_ARCH__ >= 900)
    RF_EACH(i, Count / 4)
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                   :
                   : "l"(to + 4 * i), "f"(values[4 * i]), "f"(values[4 * i + 1]),
                     "f"(values[4 * i + 2]), "f"(values[4 * i + 3])
                   : "memory");
  else
    RF_EACH(i, Count) atomicAdd(to + i, values[i]);
}

// *to = combine(*to, x), atomically, for types of 4 or 8 bytes.
template <class T, class Combine> RF_INLINE void combine_atomically(T* to, T x, Combine combine) {
  Bits<T>* word = reinterpret_cast<Bits<T>*>(to);
  Bits<T> seen = *reinterpret_cast<volatile Bits<T>*>(word), expected;
  do {
    expected = seen;
    const Bits<T> wanted = to_bits(combine(from_bits<T>(expected), x));
    seen = wanted == expected ? expected : atomicCAS(word, expected, wanted);
  } while (seen != expected);
}

}  // namespace rf
