// The state of one emulated block, and what an instruction is.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

using Word = uint64_t;
constexpr int kLanes = 32;
// Indices of registers. Constants and parameters lie in registers too, and an address is a base and an offset.
using Operands = std::vector<int>;

inline void require(bool condition, const char* fault) {
  if (!condition) throw std::runtime_error(fault);
}

struct Copy {
  uint8_t* target;
  const uint8_t* source;
  size_t size;  // the rest of the width becomes zeros
  int group;
  size_t width;
};

struct Barrier {
  int64_t arrivals, pending, bytes = 0;
  Word phase = 0;

  void update(int64_t arrived, int64_t expected_bytes) {
    pending -= arrived, bytes += expected_bytes;
    require(pending >= 0, "too many arrivals at an mbarrier");
    if (pending == 0 && bytes == 0) pending = arrivals, phase ^= 1;
  }
};

// Addresses of allocations, with their ends.
using Allocations = std::map<Word, Word>;

struct Block {
  static constexpr Word kSharedBase = 1024;

  const Allocations& allocations;
  std::vector<uint8_t> memory;
  std::map<Word, Barrier> barriers;
  std::vector<std::function<void()>> transfers;  // of TMA: they end only when no warp can go on
  static inline int counts = 0;                  // how often a counter in global memory rose
  std::span<Block> cluster;
  bool has_ended = false;

  // An address in another block has its rank, counted from 1, in the high bits.
  static constexpr int kRankShift = 24;

  std::pair<Block&, Word> in_cluster(Word address) const {
    const Word rank = (uint32_t(address) >> kRankShift) - 1;
    require(rank < cluster.size() && !cluster[rank].has_ended, "no such block runs in the cluster");
    return {cluster[rank], address & ((1 << kRankShift) - 1)};
  }

  uint8_t* shared(Word address, size_t size, size_t alignment) {
    address = uint32_t(address) - kSharedBase;
    require(address < memory.size() && address + size <= memory.size(), "shared memory out of bounds");
    require(address % alignment == 0, "shared memory misaligned");
    return memory.data() + address;
  }

  uint8_t* global(Word address, size_t size, size_t alignment) const {
    const auto next = allocations.upper_bound(address);
    require(
        next != allocations.begin() && address < std::prev(next)->second && size <= std::prev(next)->second - address,
        "global memory out of bounds");
    require(address % alignment == 0, "global memory misaligned");
    return reinterpret_cast<uint8_t*>(address);
  }
};

template <typename T>
T from_word(Word word) {
  T value;
  std::memcpy(&value, &word, sizeof(T));
  return value;
}

template <typename T>
Word to_word(T value) {
  Word word = 0;
  std::memcpy(&word, &value, sizeof(T));
  return word;
}

struct Thread {
  Block* block;
  Word* registers;  // a warp's lanes lie side by side in each
  int index;
  size_t pc = 0;
  bool waiting = false;  // set by an instruction that must be tried again
  std::vector<Copy> copies;
  int groups = 0;
  int counts_seen = -1;

  Word* place(int slot) const { return registers + slot * kLanes; }

  template <typename T = Word>
  T get(int slot) const {
    return from_word<T>(*place(slot));
  }

  template <typename T>
  void set(int slot, T value) {
    *place(slot) = to_word(value);
  }

  Word address(const Operands& x, int at) const { return get(x[at]) + get(x[at + 1]); }
};

struct Opcode {
  std::string text;

  bool is(const std::string& start) const { return (text + ".").starts_with(start + "."); }
  bool has(const std::string& part) const { return (text + ".").find("." + part + ".") != std::string::npos; }
  std::string type() const { return text.substr(text.rfind('.') + 1); }
  size_t bytes() const { return std::stoi(type().substr(1)) / 8; }
};

// Gets one thread, or a warp's first. It is empty if the opcode is of another kind.
using Action = std::function<void(Thread&, const Operands&)>;
// Gets a thread, and works on so many lanes from that one on.
using Arithmetic = std::function<void(Thread&, const Operands&, int lanes)>;

Arithmetic arithmetic(const Opcode& opcode);
Action memory_access(const Opcode& opcode);
Action warp_collective(const Opcode& opcode);

inline float from_half(uint16_t bits, bool bfloat) {
  return bfloat ? std::bit_cast<float>(uint32_t(bits) << 16) : float(std::bit_cast<_Float16>(bits));
}

inline float from_e4m3(uint8_t code) {
  const float size = (code & 0x7f) == 0x7f ? NAN : std::bit_cast<float>(uint32_t(code & 0x7f) << 20) * 0x1p120f;
  return code & 0x80 ? -size : size;
}

inline Word swizzled(Word address, Word span) { return address ^ ((address >> 3) & (span - 16)); }

// Stands in a CUtensorMap's 128 bytes.
struct TensorMap {
  Word address, sizes[5], strides[5];
  uint32_t rank, columns, rows, span;
};
