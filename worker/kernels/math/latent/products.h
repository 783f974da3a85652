// The one product of latent attention: each lane is a row, and the entries' terms are broadcast.
// So entries are read where they lie, in any order, and a softmax never crosses lanes.
#pragma once

#include "math/latent/entries.h"

namespace paddock {
namespace {

struct FloatTerms {
  using Term = float;
  static PADDOCK_INLINE void add(Reg& sum, Reg a, Reg b) { add_product(sum, a, b); }
  static PADDOCK_INLINE Vec total(Vec sums) { return sums; }
};

// For an instruction that adds two products of 16-bit values to each lane.
template <RegBits (*kAddPairs)(RegBits, RegBits, RegBits)>
struct PairTerms {
  using Term = int16_t;
  static PADDOCK_INLINE void add(Reg& sum, Reg a, Reg b) {
    RegBits bits = kAddPairs((RegBits)sum, (RegBits)a, (RegBits)b);
    settle(bits);
    sum = (Reg)bits;
  }
  static PADDOCK_INLINE Vec total(Vec sums) {
    PADDOCK_EACH_REG(__builtin_convertvector((RegInts)sums.reg[i], Reg));
  }
};

template <RegBits (*kMultiplyWords)(RegBits, RegBits)>
PADDOCK_INLINE RegBits add_pairs(RegBits sum, RegBits a, RegBits b) {
  return sum + kMultiplyWords(a, b);
}

constexpr int kLatentTile = kAccumulators >= 16 ? 8 : 4;

// sums[i] is the sum, over an even number of steps, of lanes[step] times the word at word(i, step).
template <class Terms, class Word>
PADDOCK_INLINE void multiply_lanes(Vec (&sums)[kLatentTile], const Vec* lanes, int steps,
                                   Word word) {
  PADDOCK_UNROLL for (Vec& sum : sums) sum = Vec{};
  PADDOCK_KEEP_LOOP for (size_t first = 0; first < static_cast<size_t>(steps); first += 2) {
    PADDOCK_UNROLL for (int step = 0; step < 2; ++step) {
      const Vec own = load(lanes + first + step);
      PADDOCK_UNROLL for (int i = 0; i < kLatentTile; ++i) {
        const Reg term = (Reg)broadcast_bits(word(i, first + step));
        PADDOCK_UNROLL for (int r = 0; r < kRegs; ++r) Terms::add(sums[i].reg[r], own.reg[r], term);
      }
    }
  }
  PADDOCK_UNROLL for (Vec& sum : sums) sum = Terms::total(sum);
}

// A task's queries, and their scores for one span after another.
template <class Terms>
class LatentScores {
 public:
  using Term = typename Terms::Term;
  static constexpr int kPack = 4 / sizeof(Term);

  explicit LatentScores(const LatentTask& task) : task_(task) {
    std::byte* unused = task.scratch;
    for (int index = 0; index < 2; ++index) {
      Part& part = parts_[index];
      part.stored = part_of(task.form, index);
      part.steps = in_whole_vectors(part.stored.size) / kPack;
      part.queries = reinterpret_cast<Vec*>(unused);
      part.widened = reinterpret_cast<Term*>(unused += 4 * kMaxLatentRows * part.steps);
      unused += 4 * kLatentSpan * part.steps;
      part.is_scored = query_of(task.rows[0], index);
    }
    spare = unused;
    for (int index = 0; index < 2; ++index) {
      if (parts_[index].is_scored) set_queries(index);
    }
  }

  // The last entry stands in for those that are missing from a whole tile.
  void enter(int first) {
    const std::byte* const* list = task_.entries + (first - task_.first);
    const int count = lesser(kLatentSpan, task_.end - first);
    slots = divide_up(count, kLatentTile) * kLatentTile;
    ahead_ = list + count;
    ahead_count_ = lesser(kLatentSpan, task_.end - first - count);
    for (int slot = 0; slot < slots; ++slot) entries[slot] = list[lesser(slot, count - 1)];
    for (Part& part : parts_) {
      for (int slot = 0; slot < slots; ++slot) part.terms[slot] = terms_of(part, slot);
    }
  }

  // Of kLanes rows, for each slot.
  void score(int group, Vec* scores) const {
    bool adds = false;
    for (int index = 0; index < 2; ++index) {
      const Part& part = parts_[index];
      if (!part.is_scored) continue;
      const Vec units = load(part.units + group * kLanes);
      for (int slot = 0; slot < slots; slot += kLatentTile) {
        if (!adds) prefetch(slot, group);
        const Term* terms[kLatentTile];
        PADDOCK_UNROLL for (int i = 0; i < kLatentTile; ++i) terms[i] = part.terms[slot + i];
        Vec sums[kLatentTile];
        multiply_lanes<Terms>(
            sums, part.queries + group * part.steps, part.steps,
            PADDOCK_LAMBDA(int i, size_t step) { return terms[i] + step * kPack; });
        PADDOCK_UNROLL for (int i = 0; i < kLatentTile; ++i) {
          const Vec score = sums[i] * (units * broadcast(step_of(entries[slot + i], index)));
          scores[slot + i] = adds ? scores[slot + i] + score : score;
        }
      }
      adds = true;
    }
  }

  const Term* values(int slot) const { return parts_[kValuePart].terms[slot]; }

  int slots = 0;
  const std::byte* entries[kLatentSpan];
  std::byte* spare;  // the rest of the scratch

 private:
  struct Part {
    EntryPart stored;
    int steps;
    bool is_scored;
    Vec* queries;  // [group][step]
    Term* widened;
    const Term* terms[kLatentSpan];
    alignas(64) float units[kMaxLatentRows];
  };

  static const float* query_of(const LatentRow& row, int part) {
    return part == kKeyPart ? row.key_query : row.value_query;
  }

  // The last row stands in for those that are missing from a whole vector.
  void set_queries(int index) {
    Part& part = parts_[index];
    for (int r = 0; r < in_whole_vectors(task_.row_count); ++r) {
      if (r < task_.row_count) {
        const float* query = query_of(task_.rows[r], index);
        part.units[r] =
            task_.scale * to_levels(query, part.stored.size, kMostWordLevel, part.widened);
      } else {
        part.units[r] = 0;
      }
      auto* lane = reinterpret_cast<std::byte*>(part.queries + r / kLanes * part.steps);
      lane += r % kLanes * 4;
      const Term* levels = part.widened;
      for (int step = 0, steps = part.steps; step < steps; ++step) {
        __builtin_memcpy(lane + step * sizeof(Vec), levels + step * kPack, 4);
      }
    }
  }

  PADDOCK_INLINE const Term* terms_of(const Part& part, int slot) const {
    const std::byte* stored = entries[slot] + part.stored.offset;
    if (part.stored.bits == 8 * sizeof(Term)) return reinterpret_cast<const Term*>(stored);
    const int count = part.steps * kPack;
    Term* __restrict to = part.widened + slot * count;
    with_level(part.stored.bits, [&]<class Level>(Level) {
      for (int i = 0; i < count; ++i) to[i] = reinterpret_cast<const Level*>(stored)[i];
    });
    return to;
  }

  // The groups share the fetching of the next span.
  PADDOCK_INLINE void prefetch(int slot, int group) const {
    const int groups = divide_up(task_.row_count, kLanes), bytes = entry_bytes(task_.form);
    for (int i = slot + group; i < lesser(slot + kLatentTile, ahead_count_); i += groups) {
      for (int at = 0; at < bytes; at += 64) __builtin_prefetch(ahead_[i] + at, 0, 2);
    }
  }

  const LatentTask& task_;
  Part parts_[2];
  const std::byte* const* ahead_ = nullptr;
  int ahead_count_ = 0;
};

}  // namespace
}  // namespace paddock
