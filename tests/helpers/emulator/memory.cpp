// Loads, stores, copies and mbarriers. An asynchronous copy fills its target with NaN at once and ends as late as it
// may, so that both a missing wait and a buffer that is reused too soon spoil the result.
#include "machine.h"

namespace {

constexpr int kNan = 0xff;

uint8_t* find(Thread& t, bool shared, Word address, size_t size) {
  return shared ? t.block->shared(address, size, size) : t.block->global(address, size, size);
}

void end_copies(Thread& t, int before_group) {
  std::erase_if(t.copies, [&](const Copy& copy) {
    if (copy.group >= before_group) return false;
    std::memset(copy.target, 0, copy.width);
    std::copy_n(copy.source, copy.size, copy.target);
    return true;
  });
}

Barrier& barrier_at(Thread& t, Word address) {
  require(t.block->barriers.contains(uint32_t(address)), "no mbarrier was initialised there");
  return t.block->barriers[uint32_t(address)];
}

struct Box {
  TensorMap map;
  int32_t at[5] = {};
  Word shared;

  Box(Thread& t, const Operands& x, int map_operand, Word shared) : shared(uint32_t(shared)) {
    std::memcpy(&map, t.get<void*>(x[map_operand]), sizeof(map));
    for (uint32_t dim = 0; dim < map.rank; ++dim) at[dim] = t.get<int32_t>(x[map_operand + 2 + dim]);
    t.block->shared(shared, bytes(), 128);
  }

  size_t bytes() const { return map.rows * map.span; }

  // Visits each 16-bit element in shared memory, and in the tensor unless it lies outside.
  void each(Block& block, const std::function<void(uint8_t*, uint8_t*)>& visit) const {
    for (uint32_t row = 0; row < map.rows; ++row) {
      for (uint32_t column = 0; column < map.columns; ++column) {
        Word address = map.address;
        bool inside = true;
        for (uint32_t dim = 0; dim < map.rank; ++dim) {
          const Word index = int64_t(at[dim]) + (dim == 0 ? column : dim == 1 ? row : 0);
          inside &= index < map.sizes[dim], address += index * map.strides[dim];
        }
        visit(block.shared(swizzled(shared + row * map.span + 2 * column, map.span), 2, 2),
              inside ? block.global(address, 2, 2) : nullptr);
      }
    }
  }
};

void load_box_into(Block& block, const Box& box, Word barrier_address) {
  require(!block.has_ended, "a load goes to a block that has ended");
  std::memset(block.shared(box.shared, box.bytes(), 128), kNan, box.bytes());
  block.transfers.push_back([box, &block, &barrier = block.barriers.at(uint32_t(barrier_address))] {
    box.each(block, [](uint8_t* to, uint8_t* from) { from ? std::memcpy(to, from, 2) : std::memset(to, 0, 2); });
    barrier.update(0, -int64_t(box.bytes()));
  });
}

// A multicast goes to all blocks of the cluster.
Action load_box(bool multicast) {
  return [=](Thread& t, const Operands& x) {
    const Box box(t, x, 2, t.address(x, 0));
    for (Block& block : multicast ? t.block->cluster : std::span(t.block, 1)) {
      load_box_into(block, box, t.address(x, 4 + box.map.rank));
    }
  };
}

void store_box(Thread& t, const Operands& x) {
  Box(t, x, 0, t.address(x, x.size() - 2)).each(*t.block, [](uint8_t* from, uint8_t* to) {
    if (to) std::memcpy(to, from, 2);
  });
}

void load_bytes(Thread& t, const Operands& x) {
  const size_t size = t.get<uint32_t>(x[4]);
  uint8_t *to = t.block->shared(t.address(x, 0), size, 16), *from = t.block->global(t.address(x, 2), size, 16);
  std::memset(to, kNan, size);
  t.block->transfers.push_back([=, &barrier = barrier_at(t, t.address(x, 5))] {
    std::memcpy(to, from, size);
    barrier.update(0, -int64_t(size));
  });
}

void store_bytes(Thread& t, const Operands& x) {
  const size_t size = t.get<uint32_t>(x[4]);
  std::memcpy(t.block->global(t.address(x, 0), size, 16), t.block->shared(t.address(x, 2), size, 16), size);
}

// It lands at once, so a buffer that is reused too soon spoils the result.
void store_in_cluster(Thread& t, const Operands& x) {
  const auto [block, address] = t.block->in_cluster(t.address(x, 0));
  for (int i = 0; i < 4; ++i) std::memcpy(block.shared(address, 16, 16) + 4 * i, t.place(x[2 + i]), 4);
  block.barriers.at(t.block->in_cluster(t.address(x, 6)).second).update(0, -16);
}

Action copy(const Opcode& op) {
  if (op.is("cp.async.cg") || op.is("cp.async.ca")) {
    return [](Thread& t, const Operands& x) {
      const size_t width = t.get<uint32_t>(x[4]), size = t.get<uint32_t>(x[5]);
      uint8_t* target = t.block->shared(t.address(x, 0), width, width);
      t.copies.push_back(
          {target, size ? t.block->global(t.address(x, 2), size, width) : target, size, t.groups, width});
      std::memset(target, kNan, width);
    };
  }
  if (op.is("cp.async.commit_group")) return [](Thread& t, const Operands&) { ++t.groups; };
  if (op.is("cp.async.wait_all")) return [](Thread& t, const Operands&) { end_copies(t, ++t.groups); };
  if (op.is("cp.async.wait_group")) {
    return [](Thread& t, const Operands& x) { end_copies(t, t.groups - t.get<int>(x[0])); };
  }
  if (op.is("cp.async.bulk.tensor")) return op.has("bulk_group") ? store_box : load_box(op.has("multicast::cluster"));
  if (op.is("cp.async.bulk") && op.has("mbarrier::complete_tx::bytes")) return load_bytes;
  if (op.is("cp.async.bulk.global") && op.has("bulk_group")) return store_bytes;
  return {};
}

Action mbarrier(const Opcode& op) {
  if (op.is("mbarrier.init")) {
    return [](Thread& t, const Operands& x) {
      t.block->shared(t.address(x, 0), 8, 8);
      t.block->barriers[uint32_t(t.address(x, 0))] = {t.get<int>(x[2]), t.get<int>(x[2])};
    };
  }
  if (op.is("mbarrier.arrive.shared::cluster")) {
    return [](Thread& t, const Operands& x) {
      const auto [block, address] = t.block->in_cluster(t.address(x, 1));
      block.barriers.at(address).update(1, 0);
    };
  }
  if (op.is("mbarrier.arrive")) {
    return [](Thread& t, const Operands& x) {
      barrier_at(t, t.address(x, 1)).update(1, x.size() > 3 ? t.get<int>(x[3]) : 0);
    };
  }
  if (op.is("mbarrier.try_wait.parity")) {
    return [](Thread& t, const Operands& x) {
      t.waiting = barrier_at(t, t.address(x, 1)).phase == t.get<uint32_t>(x[3]);
      t.set(x[0], true);
    };
  }
  return {};
}

}  // namespace

Action memory_access(const Opcode& op) {
  if (op.is("cp")) return copy(op);
  if (op.is("mbarrier")) return mbarrier(op);
  if (op.is("st.async") && op.has("v4")) return store_in_cluster;
  if (op.is("mapa")) {
    return [](Thread& t, const Operands& x) {
      t.set(x[0], t.get<uint32_t>(x[1]) | (t.get<uint32_t>(x[2]) + 1) << Block::kRankShift);
    };
  }
  if (op.is("nanosleep")) {
    return [](Thread& t, const Operands&) {
      t.waiting = t.counts_seen == Block::counts;
      t.counts_seen = Block::counts;
    };
  }
  if (!op.has("shared") && !op.has("global")) return {};
  const bool shared = op.has("shared");
  const size_t size = op.bytes(), count = op.has("v4") ? 4 : op.has("v2") ? 2 : 1;
  if (op.is("ld") && op.type()[0] != 's') {
    return [=](Thread& t, const Operands& x) {
      const uint8_t* source = find(t, shared, t.address(x, count), size * count);
      for (size_t i = 0; i < count; ++i) std::memcpy(&(*t.place(x[i]) = 0), source + i * size, size);
    };
  }
  if (op.is("st")) {
    return [=](Thread& t, const Operands& x) {
      uint8_t* target = find(t, shared, t.address(x, 0), size * count);
      for (size_t i = 0; i < count; ++i) std::memcpy(target + i * size, t.place(x[2 + i]), size);
    };
  }
  if (op.is("red.global.add") && op.has("f32")) {
    return [=](Thread& t, const Operands& x) {
      float* sums = reinterpret_cast<float*>(find(t, false, t.address(x, 0), size * count));
      for (size_t i = 0; i < count; ++i) sums[i] += t.get<float>(x[2 + i]);
    };
  }
  if (op.is("red.release") && op.has("add.u32")) {
    return [](Thread& t, const Operands& x) {
      *reinterpret_cast<uint32_t*>(find(t, false, t.address(x, 0), 4)) += t.get<uint32_t>(x[2]);
      ++Block::counts;
    };
  }
  if (op.is("red") && op.has("max") && op.has("u32")) {
    return [](Thread& t, const Operands& x) {
      uint32_t& word = *reinterpret_cast<uint32_t*>(find(t, false, t.address(x, 0), 4));
      word = std::max(word, t.get<uint32_t>(x[2]));
    };
  }
  if (op.is("atom") && op.has("add") && op.type()[0] == 'u') {
    return [=](Thread& t, const Operands& x) {
      uint8_t* place = find(t, shared, t.address(x, 1), size);
      Word old = 0;
      std::memcpy(&old, place, size);
      const Word sum = old + t.get(x[3]);
      std::memcpy(place, &sum, size);
      t.set(x[0], old);
    };
  }
  return {};
}
