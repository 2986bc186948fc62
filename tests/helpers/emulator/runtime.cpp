// Runs the launches of an exported kernel's own host code. Clusters run one after another, and a cooperative grid
// counts as one. Their blocks take turns, and within a block, warps run in a random order, each as far as it can go.
#include <list>
#include <numeric>
#include <random>
#include <ranges>
#include <utility>

#include "machine.h"

namespace {

enum class Kind { kArithmetic, kMemory, kWarp, kBranch, kBlockBarrier, kClusterBarrier, kExit };

// What all instructions with one opcode share.
struct Operation {
  std::string text;
  Kind kind;
  Action action;
  Arithmetic compute;
};

struct Instruction {
  const Operation* operation;
  int guard;
  bool negated;
  Operands operands;

  Kind kind() const { return operation->kind; }
  bool is_skipped_by(const Thread& thread) const { return guard >= 0 && thread.get<bool>(guard) == negated; }
};

// The first registers are the `SPECIALS` of `ptx.py`. The parameters follow.
constexpr int kSpecials = 9;

struct Program {
  std::vector<Word> registers;
  std::vector<int> parameter_sizes;
  std::vector<Instruction> instructions;
};

// These two are laid out as CUDA's.
struct LaunchAttribute {
  static constexpr int kCooperative = 2, kClusterSize = 4;

  int kind;
  alignas(8) uint32_t values[16];
};

struct LaunchConfig {
  uint32_t grid[3], block[3];
  size_t shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  uint32_t attribute_count;

  uint32_t value_of(int kind) const {
    for (const LaunchAttribute& attribute : std::span(attributes, attribute_count)) {
      if (attribute.kind == kind) return attribute.values[0];
    }
    return 0;
  }

  uint32_t cluster_size() const {
    return value_of(LaunchAttribute::kCooperative) ? grid[0] : std::max(value_of(LaunchAttribute::kClusterSize), 1u);
  }
};

// The DSL cuts long names short, so kernels may share one. It stands for the newest, and the others live on.
std::map<std::string, std::list<Program>> programs;
std::map<std::string, Operation> operations;
Allocations allocations;
std::string fault;
std::mt19937 generator;

// These only order memory or hint at caches, and the emulated memory is always in order.
bool has_no_effect(const Opcode& op) {
  return op.is("fence") || op.is("prefetch") || op.is("griddepcontrol") || op.is("createpolicy") ||
         op.is("cp.async.bulk.prefetch") || op.is("cp.async.bulk.commit_group") || op.is("cp.async.bulk.wait_group");
}

Operation decode(const Opcode& op) {
  if (op.is("bra")) return {op.text, Kind::kBranch};
  if (op.is("ret")) return {op.text, Kind::kExit};
  if (op.is("bar.sync")) return {op.text, Kind::kBlockBarrier};
  if (op.is("barrier.cluster.wait")) return {op.text, Kind::kClusterBarrier};
  if (has_no_effect(op) || op.is("barrier.cluster.arrive")) {
    return {op.text, Kind::kArithmetic, {}, [](Thread&, const Operands&, int) {}};
  }
  if (const Action action = warp_collective(op)) return {op.text, Kind::kWarp, action};
  if (const Action action = memory_access(op)) return {op.text, Kind::kMemory, action};
  return {op.text, Kind::kArithmetic, {}, arithmetic(op)};
}

void perform(const Instruction& instruction, Thread& thread) {
  try {
    instruction.operation->action(thread, instruction.operands);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(std::string(error.what()) + " at instruction " + std::to_string(thread.pc) + ", " +
                             instruction.operation->text + ", in thread " + std::to_string(thread.index));
  }
}

// Until the thread must wait for others. Returns whether it moved.
bool run_thread(const Program& program, Thread& thread) {
  for (bool moved = false;; moved = true) {
    const Instruction& next = program.instructions[thread.pc];
    if (next.is_skipped_by(thread)) {
      ++thread.pc;
    } else if (next.kind() == Kind::kBranch) {
      thread.pc = next.operands[0];
    } else if (next.kind() == Kind::kArithmetic) {
      next.operation->compute(thread, next.operands, 1);
      ++thread.pc;
    } else if (next.kind() == Kind::kMemory) {
      perform(next, thread);
      if (std::exchange(thread.waiting, false)) return moved;
      ++thread.pc;
    } else {
      return moved;
    }
  }
}

// For lanes that are at one instruction. It ends where they part, and before a lane's own access to memory: from there
// they run one after another, so that a missing wait within the warp spoils the result. Returns whether they moved.
bool run_in_step(const Program& program, std::span<Thread> lanes) {
  Thread& first = lanes[0];
  for (bool moved = false;; moved = true) {
    const Instruction& next = program.instructions[first.pc];
    const bool skipped = next.is_skipped_by(first);
    const auto differs = [&](const Thread& lane) { return next.is_skipped_by(lane) != skipped; };
    const bool may_go_on =
        skipped || next.kind() == Kind::kBranch || next.kind() == Kind::kArithmetic || next.kind() == Kind::kWarp;
    if (!may_go_on || (next.guard >= 0 && std::ranges::any_of(lanes, differs))) {
      for (Thread& lane : lanes) lane.pc = first.pc;
      return moved;
    }
    if (!skipped && next.kind() == Kind::kArithmetic) next.operation->compute(first, next.operands, kLanes);
    if (!skipped && next.kind() == Kind::kWarp) perform(next, first);
    first.pc = !skipped && next.kind() == Kind::kBranch ? next.operands[0] : first.pc + 1;
  }
}

bool run_warp(const Program& program, std::span<Thread> lanes) {
  const auto with_first = [&](const Thread& lane) { return lane.pc == lanes[0].pc; };
  bool moved = false;
  while (true) {
    if (std::ranges::all_of(lanes, with_first)) moved |= run_in_step(program, lanes);
    for (Thread& lane : lanes) moved |= run_thread(program, lane);
    if (program.instructions[lanes[0].pc].kind() != Kind::kWarp || !std::ranges::all_of(lanes, with_first))
      return moved;
  }
}

// A barrier has a number, and waits for so many threads, or else for the whole block. Returns whether one opened.
bool pass_barriers(const Program& program, std::vector<Thread>& threads) {
  std::map<uint32_t, std::vector<Thread*>> waiting;
  for (Thread& thread : threads) {
    const Instruction& next = program.instructions[thread.pc];
    if (next.kind() == Kind::kBlockBarrier) waiting[thread.get<uint32_t>(next.operands[0])].push_back(&thread);
  }
  for (const auto& [number, arrived] : waiting) {
    const Operands& x = program.instructions[arrived[0]->pc].operands;
    if (arrived.size() != (x.size() > 1 ? arrived[0]->get<uint32_t>(x[1]) : threads.size())) continue;
    for (Thread* thread : arrived) ++thread->pc;
    return true;
  }
  return false;
}

// Returns whether the barrier opened.
bool pass_cluster_barrier(const Program& program, std::vector<std::vector<Thread>>& blocks) {
  auto threads = blocks | std::views::join;
  const auto waits = [&](const Thread& t) { return program.instructions[t.pc].kind() == Kind::kClusterBarrier; };
  if (!std::ranges::all_of(threads, waits)) return false;
  for (Thread& thread : threads) ++thread.pc;
  return true;
}

// Runs the block until it must wait for another. Returns whether it moved.
bool run_block(const Program& program, Block& block, std::vector<Thread>& threads) {
  const auto has_ended = [&](const Thread& t) { return program.instructions[t.pc].kind() == Kind::kExit; };
  std::vector<int> warps(threads.size() / 32);
  std::iota(warps.begin(), warps.end(), 0);
  for (bool has_moved = false; !std::ranges::all_of(threads, has_ended); has_moved = true) {
    bool moved = false;
    std::ranges::shuffle(warps, generator);
    for (const int warp : warps) moved |= run_warp(program, std::span(threads).subspan(kLanes * warp, kLanes));
    if (!pass_barriers(program, threads) && !moved) {
      if (block.transfers.empty()) return has_moved;
      const auto chosen = block.transfers.begin() + generator() % block.transfers.size();
      (*chosen)();
      block.transfers.erase(chosen);
    }
  }
  require(block.transfers.empty(), "the block ended under a TMA load");
  return !std::exchange(block.has_ended, true);
}

void run_cluster(const Program& program, const LaunchConfig& config, uint32_t index, std::vector<Word>& registers) {
  const uint32_t size = config.cluster_size();
  std::vector<Block> blocks(size, Block{allocations, std::vector<uint8_t>(config.shared_bytes, 0xff)});
  std::vector<std::vector<Thread>> threads(size);
  for (uint32_t rank = 0; rank < size; ++rank) {
    blocks[rank].cluster = blocks;
    for (uint32_t thread = 0; thread < config.block[0]; ++thread) {
      const uint32_t lane = thread % kLanes;
      Word* of_warp = registers.data() + (rank * config.block[0] + thread - lane) * program.registers.size();
      Thread& own = threads[rank].emplace_back(&blocks[rank], of_warp + lane, int(thread));
      for (size_t slot = 0; lane == 0 && slot < program.registers.size(); ++slot) {
        std::fill_n(own.place(slot), kLanes, program.registers[slot]);
      }
      const Word specials[kSpecials] = {thread, lane,  index * size + rank,  config.block[0], config.grid[0], rank,
                                        size,   index, config.grid[0] / size};
      for (int slot = 0; slot < kSpecials; ++slot) own.set(slot, specials[slot]);
    }
  }
  while (!std::ranges::all_of(blocks, &Block::has_ended)) {
    bool moved = false;
    for (uint32_t rank = 0; rank < size; ++rank) moved |= run_block(program, blocks[rank], threads[rank]);
    require(moved || pass_cluster_barrier(program, threads), "deadlock");
  }
}

void run_grid(Program& program, const LaunchConfig& config, void** arguments) {
  require(config.grid[0] > 0 && config.block[0] <= 1024 && config.block[0] % 32 == 0, "a bad launch configuration");
  for (size_t i = 0; i < program.parameter_sizes.size(); ++i) {
    // A tensor map is used by its address.
    const size_t size = program.parameter_sizes[i];
    std::memcpy(&program.registers[kSpecials + i], size > 8 ? &arguments[i] : arguments[i], std::min<size_t>(size, 8));
  }
  const uint32_t size = config.cluster_size();
  require(config.value_of(LaunchAttribute::kClusterSize) <= 8 && config.grid[0] % size == 0, "a bad cluster");
  std::vector<Word> registers(size * config.block[0] * program.registers.size());
  for (uint32_t index = 0; index < config.grid[0] / size; ++index) run_cluster(program, config, index, registers);
}

}  // namespace

extern "C" {

void add_program(const char* name, const Word* registers, int count, const int* parameter_sizes, int parameters) {
  programs[name].push_back({{registers, registers + count}, {parameter_sizes, parameter_sizes + parameters}});
}

void add_instruction(const char* name, const char* opcode, int guard, int negated, const int* operands, int count) {
  if (!operations.contains(opcode)) operations[opcode] = decode({opcode});
  const Operation& operation = operations[opcode];
  if (operation.kind == Kind::kArithmetic && !operation.compute) fault = "the emulator lacks " + operation.text;
  programs[name].back().instructions.emplace_back(&operation, guard, negated, Operands(operands, operands + count));
}

void add_allocation(Word address, Word size) { allocations[address] = address + size; }

void reset() { allocations.clear(), generator.seed(0); }

const char* take_fault() {
  static std::string taken;
  return (taken = std::exchange(fault, "")).c_str();
}

// What csrc/launcher/dsl_runtime.cpp forwards to CUDA.

int _cudaGetDevice(int* device) { return *device = 0; }
int _cudaDeviceGetAttribute(int* value, int, int) { return *value = 227 * 1024, 0; }
int _cuKernelGetAttribute(int* value, int, void*, int) { return *value = 0; }
int _cudaFuncSetAttribute() { return 0; }
int _cudaKernelSetAttributeForDevice() { return 0; }
int _cudaLibraryLoadData(void** library) { return *library = &programs, 0; }
int _cudaLibraryGetKernel(Program** kernel, void*, const char* name) { return *kernel = &programs.at(name).back(), 0; }
void cuda_dialect_assert_success() {}

int _cudaLaunchKernelEx(const LaunchConfig* config, Program* program, void** arguments) {
  try {
    if (fault.empty()) run_grid(*program, *config, arguments);
  } catch (const std::runtime_error& error) {
    fault = error.what();
  }
  return 0;
}

int _cuTensorMapEncodeTiled(void* encoded, int, uint32_t rank, Word address, const Word* sizes, const Word* strides,
                            const uint32_t* box, const uint32_t*, int, int swizzle) {
  TensorMap map{address, {}, {2}, rank, box[0], box[1], 16u << swizzle};
  std::copy_n(sizes, rank, map.sizes);
  std::copy_n(strides, rank - 1, map.strides + 1);
  const bool good =
      address % 16 == 0 && 2 * box[0] == map.span && box[1] - 1 < 256 &&
      std::all_of(sizes, sizes + rank, [](Word size) { return size - 1 < Word(1) << 32; }) &&
      std::all_of(strides, strides + rank - 1, [](Word step) { return step % 16 == 0 && step >> 40 == 0; });
  if (!good) fault = "the driver would refuse a tensor map";
  std::memcpy(encoded, &map, sizeof(map));
  return 0;
}

}  // extern "C"
