// Instructions that touch only a thread's registers. Approximate ones are computed by the C library.
#include <cfloat>
#include <cmath>
#include <utility>

#include "machine.h"

namespace {

template <typename T, typename Function>
Arithmetic apply(Function function) {
  return [function](Thread& t, const Operands& x, int lanes) {
    constexpr int kInputs = std::is_invocable_v<Function, T> ? 1 : std::is_invocable_v<Function, T, T> ? 2 : 3;
    [&]<int... kEach>(std::integer_sequence<int, kEach...>) {
      Word *result = t.place(x[0]), *inputs[] = {t.place(x[1 + kEach])...};
      for (int lane = 0; lane < lanes; ++lane) result[lane] = to_word(function(from_word<T>(inputs[kEach][lane])...));
    }(std::make_integer_sequence<int, kInputs>());
  };
}

uint16_t to_half(float value, bool bfloat) {
  if (!bfloat) return std::bit_cast<uint16_t>(_Float16(value));
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

uint8_t to_e4m3(float value) {
  const float size = std::fmin(std::fabs(value), 448.0f);
  const int exponent = std::max(size > 0 ? std::ilogb(size) : -6, -6);
  const int code = 8 * (exponent + 6) + int(std::nearbyint(std::ldexp(size, 3 - exponent)));
  return std::isnan(value) ? 0x7f : code | std::signbit(value) << 7;
}

uint32_t permuted(uint32_t first, uint32_t second, uint32_t selector) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= ((Word(second) << 32 | first) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}

float fma_upward(float a, float b, float c) {
  const float nearest = std::fma(a, b, c);
  return nearest < (long double)a * b + c ? std::nextafter(nearest, INFINITY) : nearest;
}

float flushed(float value) { return std::fabs(value) < FLT_MIN ? std::copysign(0.0f, value) : value; }

template <typename T>
Arithmetic comparison(const Opcode& op) {
  const auto any = [&](std::initializer_list<std::string> names) {
    return std::ranges::any_of(names, [&](const std::string& name) { return op.has(name) || op.has(name + "u"); });
  };
  const bool less = any({"lt", "le", "ne", "num"}), equal = any({"eq", "le", "ge", "num"});
  const bool greater = any({"gt", "ge", "ne", "num"}), joined = op.has("and");
  const bool unordered = any({"ltu", "leu", "gtu", "geu", "equ", "neu", "nan"});
  const auto holds = [=](T a, T b) { return a < b ? less : a > b ? greater : a == b ? equal : unordered; };
  if (!joined) return apply<T>(holds);
  return apply<Word>([=](Word a, Word b, Word also) { return holds(from_word<T>(a), from_word<T>(b)) && also & 1; });
}

template <typename T>
Arithmetic integer(const Opcode& op) {
  using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
  constexpr uint32_t kBits = 8 * sizeof(T);
  const T floor = op.has("relu") ? 0 : std::numeric_limits<T>::min();
  if (op.is("setp")) return comparison<T>(op);
  if (op.is("add")) return apply<T>([](T a, T b) { return T(a + b); });
  if (op.is("sub")) return apply<T>([](T a, T b) { return T(a - b); });
  if (op.is("mul.lo")) return apply<T>([](T a, T b) { return T(a * b); });
  if (op.is("mad.lo")) return apply<T>([](T a, T b, T c) { return T(a * b + c); });
  if (op.is("mul.hi") && kBits == 32) return apply<T>([](T a, T b) { return T(Wide(a) * b >> 32); });
  if (op.is("mul.wide")) return apply<T>([](T a, T b) { return Wide(a) * b; });
  if (op.is("div")) return apply<T>([](T a, T b) { return b ? T(a / b) : T(-1); });
  if (op.is("rem")) return apply<T>([](T a, T b) { return b ? T(a % b) : T(-1); });
  if (op.is("min")) return apply<T>([=](T a, T b) { return std::max(std::min(a, b), floor); });
  if (op.is("max")) return apply<T>([=](T a, T b) { return std::max(std::max(a, b), floor); });
  if (op.is("neg")) return apply<T>([](T a) { return T(-a); });
  if (op.is("abs")) return apply<T>([](T a) { return std::max(a, T(-a)); });
  if (op.is("and")) return apply<T>([](T a, T b) { return T(a & b); });
  if (op.is("or")) return apply<T>([](T a, T b) { return T(a | b); });
  if (op.is("xor")) return apply<T>([](T a, T b) { return T(a ^ b); });
  if (op.is("not")) return apply<T>([](T a) { return T(~a); });
  if (op.is("shl")) return apply<T>([](T a, T b) { return uint32_t(b) < kBits ? T(a << b) : T(0); });
  if (op.is("shr")) return apply<T>([](T a, T b) { return T(__int128(a) >> std::min(uint32_t(b), 64u)); });
  if (op.is("clz")) return apply<T>([](T a) { return std::countl_zero(std::make_unsigned_t<T>(a)); });
  if (op.is("popc")) return apply<T>([](T a) { return std::popcount(std::make_unsigned_t<T>(a)); });
  if (op.is("cvt.rn.f32")) return apply<T>([](T a) { return float(a); });
  if (op.is("cvt.u64") || op.is("cvt.s64") || op.is("cvt.u32") || op.is("cvt.s32") || op.is("cvt.u16")) {
    return apply<T>([](T a) { return Wide(a); });
  }
  return {};
}

Arithmetic floating(const Opcode& op) {
  const bool bfloat = op.has("bf16") || op.has("bf16x2");
  if (op.is("setp")) return comparison<float>(op);
  if (op.is("add")) return apply<float>([](float a, float b) { return a + b; });
  if (op.is("sub")) return apply<float>([](float a, float b) { return a - b; });
  if (op.is("mul")) return apply<float>([](float a, float b) { return a * b; });
  if (op.is("div.rn")) return apply<float>([](float a, float b) { return a / b; });
  if (op.is("fma.rn")) return apply<float>([](float a, float b, float c) { return std::fma(a, b, c); });
  if (op.is("fma.rp")) return apply<float>(fma_upward);
  if (op.is("tanh.approx")) return apply<float>([](float a) { return std::tanh(a); });
  if (op.is("cvt.rn.satfinite.e4m3x2"))
    return apply<float>([](float a, float b) { return to_e4m3(a) << 8 | to_e4m3(b); });
  if (op.is("max")) return apply<float>([](float a, float b) { return std::fmax(a, b); });
  if (op.is("neg")) return apply<float>([](float a) { return -a; });
  if (op.is("abs")) return apply<float>([](float a) { return std::fabs(a); });
  if (op.is("copysign")) return apply<float>([](float a, float b) { return std::copysign(b, a); });
  if (op.is("ex2.approx.ftz")) return apply<float>([](float a) { return flushed(std::exp2(a)); });
  if (op.is("lg2.approx.ftz")) return apply<float>([](float a) { return std::log2(flushed(a)); });
  if (op.is("rcp.approx.ftz")) return apply<float>([](float a) { return flushed(1 / flushed(a)); });
  if (op.is("cvt.rn.bf16") || op.is("cvt.rn.f16")) return apply<float>([=](float a) { return to_half(a, bfloat); });
  if (op.is("cvt.rn.relu.f16x2")) {
    const auto half = [](float x) { return std::isnan(x) ? 0x7fff : x > 0 ? to_half(x, false) : 0; };
    return apply<float>([=](float a, float b) { return half(a) << 16 | half(b); });
  }
  if (op.is("cvt.rn.bf16x2") || op.is("cvt.rn.f16x2")) {
    return apply<float>([=](float a, float b) { return uint32_t(to_half(a, bfloat)) << 16 | to_half(b, bfloat); });
  }
  return {};
}

}  // namespace

Arithmetic arithmetic(const Opcode& op) {
  const std::string type = op.type();
  if (op.is("mov") || op.is("ld.param") || op.is("cvta.param")) return apply<Word>([](Word a) { return a; });
  if (op.is("selp")) return apply<Word>([](Word a, Word b, Word first) { return first & 1 ? a : b; });
  if (op.is("cvt.f32.f16")) return apply<uint16_t>([](uint16_t a) { return from_half(a, false); });
  if (op.is("cvt.rn.f16x2.e4m3x2")) {
    return apply<uint16_t>(
        [](uint16_t a) { return to_half(from_e4m3(a >> 8), false) << 16 | to_half(from_e4m3(a), false); });
  }
  if (op.is("prmt")) return apply<uint32_t>(permuted);
  // `ptx.py` gives these names to a mov with two halves.
  const int half_bits = type == "b64" ? 32 : 16;
  const Word low = (Word(1) << half_bits) - 1;
  if (op.is("pack")) return apply<Word>([=](Word a, Word b) { return (a & low) | b << half_bits; });
  if (op.is("unpack")) {
    return [=](Thread& t, const Operands& x, int lanes) {
      for (Thread& lane : std::span(&t, lanes)) {
        const Word both = lane.get(x[2]);
        lane.set(x[0], both & low), lane.set(x[1], both >> half_bits & low);
      }
    };
  }
  if (op.is("not.pred")) return apply<bool>([](bool a) { return !a; });
  if (type == "f32") return floating(op);
  if (type == "s16") return integer<int16_t>(op);
  if (type == "s32") return integer<int32_t>(op);
  if (type == "s64") return integer<int64_t>(op);
  if (type == "u16" || type == "b16") return integer<uint16_t>(op);
  if (type == "u32" || type == "b32" || type == "pred") return integer<uint32_t>(op);
  if (type == "u64" || type == "b64") return integer<uint64_t>(op);
  return {};
}
