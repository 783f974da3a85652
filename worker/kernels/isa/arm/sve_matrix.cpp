// SVE with the bf16 and i8mm extensions, as on Graviton 3 and 4.
//
// In each 128 bits, their matrix instructions multiply two outputs by two rows over two lines of a
// panel, which is twice the work of a dot product. An odd last row takes dot products, which are
// defined to give the same bits.
#include "isa/arm/sve_registers.h"
#include "math/attention/bf16_attention.h"
#include "math/linear/quantized_linear.h"

namespace paddock {
namespace {

// The even or the odd lanes of a and b, in turn.
template <class Lanes>
PADDOCK_INLINE Lanes interleave(bool odd, Lanes a, Lanes b) {
  const svuint32_t left = lanes((RegBits)a), right = lanes((RegBits)b);
  return (Lanes)RegBits(odd ? svtrn2(left, right) : svtrn1(left, right));
}

// Two rows share two registers: the first has their even outputs, and the second their odd ones.
struct RowPairs {
  static constexpr bool is_paired(int r, int rows) { return r < rows / 2 * 2; }

  static PADDOCK_INLINE Reg by_output(int r, int rows, Reg values) {
    return is_paired(r, rows) ? interleave(r % 2, values, values) : values;
  }

  template <class OfRow>
  static PADDOCK_INLINE auto by_row(int r, int rows, OfRow of_row) {
    return is_paired(r, rows) ? interleave(false, of_row(r & ~1), of_row(r | 1)) : of_row(r);
  }

  template <int kCount, int kWidth>
  static PADDOCK_INLINE void reorder(Vec (&sums)[kCount][kWidth]) {
    PADDOCK_UNROLL for (int r = 0; r + 1 < kCount; r += 2) {
      PADDOCK_UNROLL for (int i = 0; i < kWidth * kRegs; ++i) {
        Reg &a = sums[r][i / kRegs].reg[i % kRegs], &b = sums[r + 1][i / kRegs].reg[i % kRegs];
        const Reg evens = interleave(false, a, b);
        b = interleave(true, a, b);
        a = evens;
      }
    }
  }
};

PADDOCK_INLINE svuint64_t spread_eight(const std::byte* from) {
  uint64_t eight;
  __builtin_memcpy(&eight, from, sizeof eight);
  return svdup_u64(eight);
}

// Adds the products of two lines and eight bytes of each row, to sum(r, reg) in RowPairs.
template <bool kInterleaved, int kCount, int kWide, class Sum, class Line, class Matrix, class Dot>
PADDOCK_INLINE void add_lines(Sum sum, const std::byte* input, size_t stride, Line line,
                              Matrix matrix, Dot dot) {
  RegBits rows[kCount / 2 + 1];
  PADDOCK_UNROLL for (int pair = 0; pair < kCount / 2; ++pair, input += 2 * stride) {
    rows[pair] = svreinterpret_u32(svtrn1(spread_eight(input), spread_eight(input + stride)));
  }
  PADDOCK_UNROLL for (int reg = 0; reg < kWide; ++reg) {
    const RegBits lines[] = {line(0, reg), line(1, reg)};
    PADDOCK_UNROLL for (int r = 0; r < kCount / 2 * 2; ++r) {
      matrix(sum(r, reg), kInterleaved ? lines[r % 2] : interleave(r % 2, lines[0], lines[1]),
             rows[r / 2]);
    }
    PADDOCK_UNROLL for (int i = 0; i < kCount % 2 * 2; ++i) {
      dot(sum(kCount - 1, reg), kInterleaved ? interleave(i, lines[0], lines[1]) : lines[i],
          broadcast_bits(input + 4 * i));
    }
  }
}

struct Bf16Matrix {
  using Layout = RowPairs;
  static constexpr int kPairs = 2;

  static PADDOCK_INLINE RegBits weights(const std::byte* lines, int i, int reg) {
    return (RegBits)interleave(i, load(lines).reg[reg], load(lines + sizeof(Vec)).reg[reg]);
  }

  template <bool kUnpacked = false, int kCount, int kWidth, class Panel>
  static PADDOCK_INLINE void add(Vec (&sums)[kCount][kWidth], const std::byte* input, size_t stride,
                                 Panel panel) {
    const auto halves = [](RegBits pairs) { return svreinterpret_bf16(lanes(pairs)); };
    add_lines<kUnpacked, kCount, kWidth * kRegs>(
        PADDOCK_LAMBDA(int r, int reg)->Reg & { return sums[r][reg / kRegs].reg[reg % kRegs]; },
        input, stride,
        PADDOCK_LAMBDA(int i, int reg) {
          return (RegBits)load(panel(reg / kRegs) + i * sizeof(Vec)).reg[reg % kRegs];
        },
        PADDOCK_LAMBDA(Reg & sum, RegBits weights, RegBits inputs) {
          sum = svbfmmla(floats(sum), halves(weights), halves(inputs));
        },
        PADDOCK_LAMBDA(Reg & sum, RegBits weights, RegBits inputs) {
          sum = svbfdot(floats(sum), halves(weights), halves(inputs));
        });
  }
};

struct ByteMatrix : PlainDot {
  using Layout = RowPairs;
  static constexpr Correction kCorrection = Correction::as_float;
  static constexpr bool kArranges = true;

  static PADDOCK_INLINE void arrange(RegBits& first, RegBits& second) {
    const RegBits evens = interleave(false, first, second);
    second = interleave(true, first, second);
    first = evens;
  }

  template <int kQuads, int kCount, int kWide, class At>
  static PADDOCK_INLINE void dot(RegBits (&dots)[kCount][kWide], At& at, int first) {
    const auto bytes = [](RegBits weights) { return svreinterpret_u8(lanes(weights)); };
    assign(
        dots, PADDOCK_LAMBDA(int r, int) {
          return Layout::by_row(
              r, kCount, PADDOCK_LAMBDA(int row) { return at.correction(row, first); });
        });
    PADDOCK_UNROLL for (int pair = 0; pair < kQuads / 2; ++pair) {
      const int quad = first + 2 * pair;
      add_lines<At::kArranged, kCount, kWide>(
          PADDOCK_LAMBDA(int r, int reg)->RegBits & { return dots[r][reg]; }, at.input + 4 * quad,
          at.input_stride, PADDOCK_LAMBDA(int i, int reg) { return at.quad(quad + i, reg); },
          PADDOCK_LAMBDA(RegBits & sum, RegBits weights, RegBits inputs) {
            sum = bits(svusmmla(signed_lanes(sum), bytes(weights), signed_bytes(inputs)));
          },
          PADDOCK_LAMBDA(RegBits & sum, RegBits weights, RegBits inputs) {
            sum = bits(svusdot(signed_lanes(sum), bytes(weights), signed_bytes(inputs)));
          });
      at.forget_loads();
    }
  }
};

}  // namespace

constinit const Upgrade PADDOCK_WITH_SVE_BITS(kSveMatrix) = {
    .linear =
        with_integers<ByteMatrix, ByteMatrix>({{kLinear<UnpackedOnce<Bf16Linear<Bf16Matrix>>>}}),
    .attention = kBf16Attention<Bf16Multiplier<Bf16Matrix>>};

}  // namespace paddock
