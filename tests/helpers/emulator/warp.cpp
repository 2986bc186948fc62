// Instructions that a whole warp runs together. A wgmma ends at once, and each warp computes its own 16 rows.
#include <array>
#include <numeric>

#include "machine.h"

namespace {

constexpr int kDepth = 16, kMaxColumns = 256;

struct Factors {
  float a[16][kDepth], b[kDepth][kMaxColumns];
};

float half_in(Word word, int half, bool bfloat) { return from_half(word >> 16 * half, bfloat); }

void read_left(const Thread& first, const int* slots, bool bfloat, Factors& factors) {
  for (int i = 0; i < 4; ++i) {
    const Word* words = first.place(slots[i]);
    for (int lane = 0; lane < kLanes; ++lane) {
      float* pair = &factors.a[lane / 4 + i % 2 * 8][lane % 4 * 2 + i / 2 * 8];
      pair[0] = half_in(words[lane], 0, bfloat), pair[1] = half_in(words[lane], 1, bfloat);
    }
  }
}

// `addends` is null for zeros.
void multiply(const Thread& first, const Factors& factors, int columns, const int* sums, const int* addends) {
  using Eight = float __attribute__((vector_size(32)));
  for (int start = 0; start < columns; start += 8) {
    for (int band = 0; band < 2; ++band) {
      Eight product[8] = {}, right;
      for (int k = 0; k < kDepth; ++k) {
        std::memcpy(&right, &factors.b[k][start], sizeof(right));
        for (int row = 0; row < 8; ++row) product[row] += factors.a[8 * band + row][k] * right;
      }
      float pairs[kLanes][2];
      std::memcpy(pairs, product, sizeof(pairs));
      for (int half = 0; half < 2; ++half) {
        const int i = start / 2 + 2 * band + half;
        Word *sum = first.place(sums[i]), *addend = addends ? first.place(addends[i]) : nullptr;
        for (int lane = 0; lane < kLanes; ++lane) {
          sum[lane] = to_word(pairs[lane][half] + (addend ? from_word<float>(addend[lane]) : 0.0f));
        }
      }
    }
  }
}

// The first of eight elements that lie together: along `index` if it is transposed, and else along `k`.
uint16_t* described(Block& block, Word descriptor, bool transposed, int index, int k) {
  const auto field = [&](int bit) { return (descriptor >> bit & 0x3fff) << 4; };
  const Word span = 256 >> (descriptor >> 62), width = span / 2;
  const Word offset = transposed ? index / width * field(16) + index % width * 2 + k / 8 * field(32) + k % 8 * span
                                 : index / 8 * field(32) + index % 8 * span + 2 * k;
  return reinterpret_cast<uint16_t*>(block.shared(swizzled(field(0) + offset, span), 16, 16));
}

// Visits so many rows of A, or columns of B, from `start` on.
template <typename Visit>
void read_shared(Block& block, Word descriptor, bool transposed, int start, int count, Visit visit) {
  for (int index = 0; index < count; index += transposed ? 8 : 1) {
    for (int k = 0; k < kDepth; k += transposed ? 1 : 8) {
      const uint16_t* eight = described(block, descriptor, transposed, start + index, k);
      for (int i = 0; i < 8; ++i) transposed ? visit(index + i, k, eight[i]) : visit(index, k + i, eight[i]);
    }
  }
}

int first_row(const Thread& t) { return t.index / kLanes % 4 * 16; }

Action wgmma(int columns, bool bfloat) {
  return [=](Thread& t, const Operands& x) {
    const int* after_sums = x.data() + columns / 2;
    const bool in_registers = x.size() - columns / 2 == 9;
    const int* right = after_sums + (in_registers ? 4 : 1);
    Factors factors;
    if (in_registers) {
      read_left(t, after_sums, bfloat, factors);
    } else {
      read_shared(*t.block, t.get(after_sums[0]), t.get(right[4]), first_row(t), 16,
                  [&](int row, int k, uint16_t bits) { factors.a[row][k] = from_half(bits, bfloat); });
    }
    read_shared(*t.block, t.get(right[0]), t.get(x.back()), 0, columns,
                [&](int column, int k, uint16_t bits) { factors.b[k][column] = from_half(bits, bfloat); });
    multiply(t, factors, columns, x.data(), t.get<bool>(right[1]) ? x.data() : nullptr);
  };
}

// Like the tensor cores, it keeps 14 bits of each sum.
Action wgmma_e4m3(int columns) {
  return [=](Thread& t, const Operands& x) {
    constexpr int kDeep = 2 * kDepth;
    const int* after_sums = x.data() + columns / 2;
    const bool in_registers = x.size() - columns / 2 == 8;
    const int* right = after_sums + (in_registers ? 4 : 1);
    float a[16][kDeep], b[kMaxColumns][kDeep];
    const auto read = [&](int slot, int start, int count, float (*into)[kDeep]) {
      read_shared(*t.block, t.get(slot), false, start, count, [&](int index, int k, uint16_t bits) {
        into[index][2 * k] = from_e4m3(bits), into[index][2 * k + 1] = from_e4m3(bits >> 8);
      });
    };
    for (int row = 0; row < 16 && in_registers; ++row) {
      for (int k = 0; k < kDeep; ++k) {
        a[row][k] = from_e4m3((&t)[row % 8 * 4 + k / 4 % 4].get(after_sums[row / 8 + k / 16 * 2]) >> k % 4 * 8);
      }
    }
    if (!in_registers) read(after_sums[0], first_row(t), 16, a);
    read(right[0], 0, columns, b);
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
    read_left(t, &x[4], bfloat, factors);
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        factors.b[lane % 4 * 2 + (i & 1) + (i & 2) * 4][lane / 4] = half_in(t.place(x[8 + i / 2])[lane], i & 1, bfloat);
      }
    }
    multiply(t, factors, 8, &x[0], &x[10]);
  };
}

void mma_tf32(Thread& t, const Operands& x) {
  Factors factors;
  for (int k = 8; k < kDepth; ++k) {
    for (auto& row : factors.a) row[k] = 0;
    std::fill_n(factors.b[k], 8, 0);
  }
  const auto value = [&](int lane, int slot) {
    return std::bit_cast<float>((&t)[lane].get<uint32_t>(x[slot]) & ~0x1fffu);
  };
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) factors.a[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = value(lane, 4 + i);
    for (int i = 0; i < 2; ++i) factors.b[lane % 4 + i * 4][lane / 4] = value(lane, 8 + i);
  }
  multiply(t, factors, 8, &x[0], &x[10]);
}

Action move_matrices(bool storing, bool transposed) {
  return [=](Thread& t, const Operands& x) {
    uint16_t* rows[32];
    for (int lane = 0; lane < 32; ++lane) {
      rows[lane] = reinterpret_cast<uint16_t*>(t.block->shared((&t)[lane].address(x, storing ? 0 : 4), 16, 16));
    }
    for (int matrix = 0; matrix < 4; ++matrix) {
      Word* words = t.place(x[2 * storing + matrix]);
      uint16_t* const* own = rows + 8 * matrix;
      for (int lane = 0; lane < kLanes; ++lane) {
        const int row = lane / 4, column = lane % 4 * 2;
        uint16_t& low = transposed ? own[column][row] : own[row][column];
        uint16_t& high = transposed ? own[column + 1][row] : own[row][column + 1];
        if (storing) {
          low = words[lane], high = words[lane] >> 16;
        } else {
          words[lane] = low | uint32_t(high) << 16;
        }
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
