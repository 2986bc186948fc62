// Instructions that a whole warp runs together. A wgmma ends at once, and each warp computes its own 16 rows.
#include <array>
#include <numeric>

#include "machine.h"

namespace {

constexpr int kDepth = 16, kMaxColumns = 256;

struct Factors {
  float a[16][kDepth], b[kDepth][kMaxColumns];
};

float half_in(const Thread& t, int slot, int half, bool bfloat) { return from_half(t.get(slot) >> 16 * half, bfloat); }

void read_left(Thread* lanes, const int* slots, bool bfloat, Factors& factors) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      factors.a[lane / 4 + (i & 2) * 4][lane % 4 * 2 + (i & 1) + (i & 4) * 2] =
          half_in(lanes[lane], slots[i / 2], i & 1, bfloat);
    }
  }
}

// `addends` is null for zeros.
void multiply(Thread* lanes, const Factors& factors, int columns, const int* sums, const int* addends) {
  float product[16][kMaxColumns];
  for (int row = 0; row < 16; ++row) {
    std::fill_n(product[row], columns, 0.0f);
    for (int k = 0; k < kDepth; ++k) {
      for (int column = 0; column < columns; ++column) product[row][column] += factors.a[row][k] * factors.b[k][column];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < columns / 2; ++i) {
      const float value = product[lane / 4 + (i & 2) * 4][i / 4 * 8 + lane % 4 * 2 + (i & 1)];
      lanes[lane].set(sums[i], value + (addends ? lanes[lane].get<float>(addends[i]) : 0.0f));
    }
  }
}

uint16_t* described(Block& block, Word descriptor, bool transposed, int index, int k) {
  const auto field = [&](int bit) { return (descriptor >> bit & 0x3fff) << 4; };
  const Word span = 256 >> (descriptor >> 62), width = span / 2;
  const Word offset = transposed ? index / width * field(16) + index % width * 2 + k / 8 * field(32) + k % 8 * span
                                 : index / 8 * field(32) + index % 8 * span + 2 * k;
  return reinterpret_cast<uint16_t*>(block.shared(swizzled(field(0) + offset, span), 2, 2));
}

Action wgmma(int columns, bool bfloat) {
  return [=](Thread& t, const Operands& x) {
    const int* after_sums = x.data() + columns / 2;
    const bool in_registers = x.size() - columns / 2 == 9;
    const int* right = after_sums + (in_registers ? 4 : 1);
    Factors factors;
    if (in_registers) read_left(&t, after_sums, bfloat, factors);
    for (int k = 0; k < kDepth; ++k) {
      for (int row = 0; row < 16 && !in_registers; ++row) {
        const int index = t.index / 32 % 4 * 16 + row;
        factors.a[row][k] = from_half(*described(*t.block, t.get(after_sums[0]), t.get(right[4]), index, k), bfloat);
      }
      for (int column = 0; column < columns; ++column) {
        factors.b[k][column] = from_half(*described(*t.block, t.get(right[0]), t.get(x.back()), column, k), bfloat);
      }
    }
    multiply(&t, factors, columns, x.data(), t.get<bool>(right[1]) ? x.data() : nullptr);
  };
}

// Like the tensor cores, it keeps 14 bits of each sum.
Action wgmma_e4m3(int columns) {
  return [=](Thread& t, const Operands& x) {
    constexpr int kDeep = 2 * kDepth;
    const int* after_sums = x.data() + columns / 2;
    const bool in_registers = x.size() - columns / 2 == 8;
    const int* right = after_sums + (in_registers ? 4 : 1);
    const auto shared = [&](int slot, int index, int k) {
      return from_e4m3(*described(*t.block, t.get(slot), false, index, k / 2) >> k % 2 * 8);
    };
    float a[16][kDeep], b[kMaxColumns][kDeep];
    for (int k = 0; k < kDeep; ++k) {
      for (int row = 0; row < 16; ++row) {
        a[row][k] = in_registers
                        ? from_e4m3((&t)[row % 8 * 4 + k / 4 % 4].get(after_sums[row / 8 + k / 16 * 2]) >> k % 4 * 8)
                        : shared(after_sums[0], t.index / 32 % 4 * 16 + row, k);
      }
      for (int column = 0; column < columns; ++column) b[column][k] = shared(right[0], column, k);
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < columns / 2; ++i) {
        const float *row = a[lane / 4 + (i & 2) * 4], *column = b[i / 4 * 8 + lane % 4 * 2 + (i & 1)];
        const float sum =
            std::inner_product(row, row + kDeep, column, t.get<bool>(right[1]) ? (&t)[lane].get<float>(x[i]) : 0.0f);
        (&t)[lane].set(x[i], std::bit_cast<uint32_t>(sum) & ~0x3ffu);
      }
    }
  };
}

Action mma(bool bfloat) {
  return [=](Thread& t, const Operands& x) {
    Factors factors;
    read_left(&t, &x[4], bfloat, factors);
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        factors.b[lane % 4 * 2 + (i & 1) + (i & 2) * 4][lane / 4] = half_in((&t)[lane], x[8 + i / 2], i & 1, bfloat);
      }
    }
    multiply(&t, factors, 8, &x[0], &x[10]);
  };
}

void mma_tf32(Thread& t, const Operands& x) {
  Factors factors{};
  const auto value = [&](int lane, int slot) {
    return std::bit_cast<float>((&t)[lane].get<uint32_t>(x[slot]) & ~0x1fffu);
  };
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) factors.a[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = value(lane, 4 + i);
    for (int i = 0; i < 2; ++i) factors.b[lane % 4 + i * 4][lane / 4] = value(lane, 8 + i);
  }
  multiply(&t, factors, 8, &x[0], &x[10]);
}

Action move_matrices(bool storing, bool transposed) {
  return [=](Thread& t, const Operands& x) {
    uint16_t* rows[32];
    for (int lane = 0; lane < 32; ++lane) {
      rows[lane] = reinterpret_cast<uint16_t*>(t.block->shared((&t)[lane].address(x, storing ? 0 : 4), 16, 16));
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 8; ++i) {
        const int matrix = i / 2, row = lane / 4, column = lane % 4 * 2 + i % 2;
        uint16_t& element = transposed ? rows[8 * matrix + column][row] : rows[8 * matrix + row][column];
        auto* half = reinterpret_cast<char*>((&t)[lane].registers + x[2 * storing + matrix]) + i % 2 * 2;
        storing ? std::memcpy(&element, half, 2) : std::memcpy(half, &element, 2);
      }
    }
  };
}

void transpose(Thread& t, const Operands& x) {
  uint32_t words[32] = {};
  for (int i = 0; i < 64; ++i) {
    const int source = i % 8 * 8 + i / 8;
    words[i / 2] |= ((&t)[source / 2].get(x[1]) >> source % 2 * 16 & 0xffff) << i % 2 * 16;
  }
  for (int lane = 0; lane < 32; ++lane) (&t)[lane].set(x[0], words[lane]);
}

}  // namespace

Action warp_collective(const Opcode& op) {
  const bool bfloat = op.has("bf16");
  if (op.is("wgmma.mma_async")) {
    const int columns = std::stoi(op.text.substr(op.text.find("m64n") + 4));
    return op.has("e4m3") ? wgmma_e4m3(columns) : wgmma(columns, bfloat);
  }
  if (op.is("mma.sync.aligned.m16n8k16.row.col.f32")) return mma(bfloat);
  if (op.is("mma.sync.aligned.m16n8k8.row.col.f32.tf32")) return mma_tf32;
  if ((op.is("ldmatrix") || op.is("stmatrix")) && op.has("x4"))
    return move_matrices(op.is("stmatrix"), op.has("trans"));
  if (op.is("movmatrix")) return transpose;
  if (op.is("bar.warp.sync") || op.is("wgmma") || op.is("setmaxnreg")) return [](Thread&, const Operands&) {};
  if (op.is("elect.sync")) {
    return [](Thread& t, const Operands& x) {
      for (int lane = 0; lane < 32; ++lane) (&t)[lane].set(x[0], 0), (&t)[lane].set(x[1], lane == 0);
    };
  }
  if (op.is("shfl.sync.idx") || op.is("shfl.sync.bfly")) {
    return [crossed = op.has("bfly")](Thread& t, const Operands& x) {
      std::array<Word, 32> values;
      for (int lane = 0; lane < 32; ++lane) {
        const Word named = (&t)[lane].get(x[2]), own_bits = t.get(x[3]) >> 8 & 31;
        values[lane] = (&t)[(crossed ? named ^ lane : (named & ~own_bits) | (lane & own_bits)) & 31].get(x[1]);
      }
      for (int lane = 0; lane < 32; ++lane) (&t)[lane].set(x[0], values[lane]);
    };
  }
  if (op.is("vote.sync")) {
    return [all = op.has("all"), any = op.has("any")](Thread& t, const Operands& x) {
      uint32_t ballot = 0;
      for (int lane = 0; lane < 32; ++lane) ballot |= uint32_t((&t)[lane].get<bool>(x[1])) << lane;
      for (int lane = 0; lane < 32; ++lane) (&t)[lane].set(x[0], all ? ballot == ~0u : any ? ballot != 0 : ballot);
    };
  }
  return {};
}
