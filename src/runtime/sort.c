// Sorting and selection. The order in which an unstable method leaves equal keys depends on its
// every step, so each takes the steps that eager takes: introsort, introselect and a heap as in
// GNU's C++ library, and Hoare's selection for one rank.

#include <stdbool.h>

#include "runtime/interface.h"

typedef struct {
  int64_t key;
  int64_t position;
} Ranked;

typedef struct {
  const void* keys;
  bool is_wide;
  int64_t stride;
  int64_t length;
} KeyRow;

enum {
  /// Up to here, comparing all pairs is faster than clearing a radix sort's counters.
  kShortRow = 32,
  kDigitBits = 8,
  kDigits = 1 << kDigitBits,

  /// A split looks this far ahead at each end.
  kSplitBlock = 64,

  // Parts this short are left to insertion.
  kShortSortedPart = 16,
  kShortSelectedPart = 3,
};

static inline Ranked ranked_at(KeyRow row, int64_t position) {
  const int64_t place = position * row.stride;
  return (Ranked){
      row.is_wide ? ((const int64_t*)row.keys)[place] : ((const int32_t*)row.keys)[place],
      position};
}

static inline void swap_ranked(Ranked* a, Ranked* b) {
  const Ranked held = *a;
  *a = *b;
  *b = held;
}

/// The rounds of partitioning after which the keys are taken to defeat the choice of pivots.
static int fair_rounds(int64_t length) { return 2 * (63 - __builtin_clzll((uint64_t)length)); }

/// Each entry goes to the place that the number of those that belong before it gives.
static Ranked* sort_by_counting(const Ranked* entries, int64_t length, Ranked* sorted) {
  for (int64_t index = 0; index < length; ++index) {
    const int64_t key = entries[index].key;
    int64_t before = 0;
    for (int64_t other = 0; other < index; ++other) before += entries[other].key <= key;
    for (int64_t other = index + 1; other < length; ++other) before += entries[other].key < key;
    sorted[before] = entries[index];
  }
  return sorted;
}

/// Sorts by each digit in which the distances from the least key differ, from the lowest up.
static Ranked* sort_by_digits(Ranked* entries, int64_t length, Ranked* spare) {
  int64_t least = entries[0].key;
  for (int64_t index = 0; index < length; ++index)
    least = entries[index].key < least ? entries[index].key : least;
  uint64_t used = 0;
  for (int64_t index = 0; index < length; ++index)
    used |= (uint64_t)entries[index].key - (uint64_t)least;

  for (int shift = 0; shift < 64; shift += kDigitBits) {
    if ((used >> shift) % kDigits == 0) continue;
    int64_t starts[kDigits + 1] = {0};
    for (int64_t index = 0; index < length; ++index)
      ++starts[(((uint64_t)entries[index].key - (uint64_t)least) >> shift) % kDigits + 1];
    for (int digit = 1; digit < kDigits; ++digit) starts[digit] += starts[digit - 1];
    for (int64_t index = 0; index < length; ++index) {
      const Ranked entry = entries[index];
      spare[starts[(((uint64_t)entry.key - (uint64_t)least) >> shift) % kDigits]++] = entry;
    }
    Ranked* const emptied = entries;
    entries = spare;
    spare = emptied;
  }
  return entries;
}

static void sort_by_insertion(Ranked* first, const Ranked* last) {
  for (Ranked* next = first; next < last; ++next) {
    const Ranked entry = *next;
    Ranked* hole = next;
    for (; hole > first && entry.key < hole[-1].key; --hole) *hole = hole[-1];
    *hole = entry;
  }
}

/// Replaces the root of a part of a heap, whose greatest is on top. The hole sinks to a leaf, and
/// the entry rises from there.
static void replace_in_heap(Ranked* heap, int64_t size, int64_t root, Ranked entry) {
  int64_t hole = root;
  for (int64_t child = 2 * hole + 1; child < size; hole = child, child = 2 * hole + 1) {
    child += child + 1 < size && heap[child + 1].key >= heap[child].key;
    heap[hole] = heap[child];
  }
  for (; hole > root && heap[(hole - 1) / 2].key < entry.key; hole = (hole - 1) / 2)
    heap[hole] = heap[(hole - 1) / 2];
  heap[hole] = entry;
}

/// Sorts `heap`, after each later key of `row` that is less than its greatest has replaced that.
static void sort_by_heap(Ranked* heap, int64_t size, KeyRow row) {
  for (int64_t root = size / 2 - 1; root >= 0; --root)
    replace_in_heap(heap, size, root, heap[root]);
  for (int64_t position = size; position < row.length; ++position) {
    const Ranked entry = ranked_at(row, position);
    if (__builtin_expect(entry.key < heap[0].key, 0)) replace_in_heap(heap, size, 0, entry);
  }
  while (--size > 0) {
    const Ranked entry = heap[size];
    heap[size] = heap[0];
    replace_in_heap(heap, size, 0, entry);
  }
}

static void sort_at_worst(Ranked* first, const Ranked* last) {
  sort_by_heap(first, last - first, (KeyRow){0});
}

/// Makes the exchanges of a split between `*first` and `*last`, until those are close. It lists the
/// misplaced entries of a block at each end, since a branch on each key is often mispredicted.
static void exchange_by_blocks(Ranked** first, Ranked** last, int64_t pivot) {
  uint8_t lows[kSplitBlock];
  uint8_t highs[kSplitBlock];
  while (*last - *first > (int64_t)2 * kSplitBlock) {
    int low_count = 0;
    int high_count = 0;
    for (int step = 1; step <= kSplitBlock; ++step) {
      lows[low_count] = highs[high_count] = (uint8_t)step;
      low_count += (*first)[step].key >= pivot;
      high_count += (*last)[-step].key <= pivot;
    }
    const int pairs = low_count < high_count ? low_count : high_count;
    for (int pair = 0; pair < pairs; ++pair) swap_ranked(*first + lows[pair], *last - highs[pair]);
    *first += pairs < low_count ? lows[pairs] - 1 : kSplitBlock;
    *last -= pairs < high_count ? highs[pairs] - 1 : kSplitBlock;
  }
}

/// Splits around the median of three. None before the result is greater than any from it on.
static Ranked* split_at_median(Ranked* first, Ranked* last) {
  Ranked* const a = first + 1;
  Ranked* const b = first + (last - first) / 2;
  Ranked* const c = last - 1;
  Ranked* const lesser = a->key < b->key ? a : b;
  Ranked* const greater = a->key < b->key ? b : a;
  swap_ranked(first, greater->key < c->key ? greater : (lesser->key < c->key ? c : lesser));

  const int64_t pivot = first->key;
  exchange_by_blocks(&first, &last, pivot);
  for (;; swap_ranked(first, last)) {
    while ((++first)->key < pivot) {
    }
    while (pivot < (--last)->key) {
    }
    if (first >= last) return first;
  }
}

static void sort_by_splitting(Ranked* first, Ranked* last, int rounds) {
  for (; last - first > kShortSortedPart && rounds > 0; --rounds) {
    Ranked* const cut = split_at_median(first, last);
    sort_by_splitting(cut, last, rounds - 1);
    last = cut;
  }
  (last - first > kShortSortedPart ? sort_at_worst : sort_by_insertion)(first, last);
}

/// Moves the entry that belongs at `place` there, with none greater before it and none less after.
static void select_by_splitting(Ranked* first, const Ranked* place, Ranked* last) {
  for (int rounds = fair_rounds(last - first); last - first > kShortSelectedPart && rounds > 0;
       --rounds) {
    Ranked* const cut = split_at_median(first, last);
    *(cut <= place ? &first : &last) = cut;
  }
  (last - first > kShortSelectedPart ? sort_at_worst : sort_by_insertion)(first, last);
}

static inline void order_ranked(Ranked* a, Ranked* b) {
  if (b->key < a->key) swap_ranked(a, b);
}

/// Selects as `select_by_splitting` does, but each round puts its pivot in its final place.
static void select_by_pivots(Ranked* first, const Ranked* place, Ranked* last) {
  for (int rounds = 2 * fair_rounds(last - first); last - first > 2 && rounds > 0; --rounds) {
    Ranked* low = first + 1;
    Ranked* high = last - 1;
    swap_ranked(first + (high - first) / 2, low);
    order_ranked(low, high);
    order_ranked(first, high);
    order_ranked(low, first);

    // The pivot is at the front, and the other two of the three stop the scans.
    for (const int64_t pivot = first->key;; swap_ranked(low, high)) {
      while ((++low)->key < pivot) {
      }
      while (pivot < (--high)->key) {
      }
      if (high < low) break;
    }
    swap_ranked(first, high);
    if (high <= place) first = low;
    if (high >= place) last = high;
  }
  (last - first > 2 ? sort_at_worst : sort_by_insertion)(first, last);
}

/// Whether a key from `first` up to `last` occurs twice among the `length` of `sorted`.
static bool has_ties(const Ranked* sorted, int64_t length, int64_t first, int64_t last) {
  for (int64_t index = first > 0 ? first : 1; index <= last && index < length; ++index) {
    if (sorted[index].key == sorted[index - 1].key) return true;
  }
  return false;
}

/// Gives the equal keys in a part of `sorted` the order in which `sort_by_splitting` would leave
/// that part of `entries`. A long row nearly always has a few ties by chance, so this splits only
/// the parts that hold one.
static void order_ties(Ranked* sorted, Ranked* entries, int64_t length, int64_t first, int64_t last,
                       int rounds) {
  if (!has_ties(sorted, length, first, last)) return;
  if (last - first > kShortSortedPart && rounds > 0) {
    const int64_t cut = split_at_median(entries + first, entries + last) - entries;
    order_ties(sorted, entries, length, first, cut, rounds - 1);
    order_ties(sorted, entries, length, cut, last, rounds - 1);
    return;
  }
  sort_by_splitting(entries + first, entries + last, rounds);
  for (int64_t index = first; index < last; ++index) sorted[index] = entries[index];
}

static void load_ranked(KeyRow row, int64_t count, Ranked* entries) {
  for (int64_t position = 0; position < count; ++position)
    entries[position] = ranked_at(row, position);
}

/// Without ties, all methods agree, and a stable one is the fastest.
static const Ranked* sort_row(KeyRow row, Ranked* entries, bool is_stable) {
  const int64_t length = row.length;
  Ranked* const sorted = length <= kShortRow ? sort_by_counting(entries, length, entries + length)
                                             : sort_by_digits(entries, length, entries + length);
  if (is_stable || length <= kShortSortedPart || !has_ties(sorted, length, 0, length))
    return sorted;
  Ranked* const spare = sorted == entries ? entries + length : entries;
  load_ranked(row, length, spare);
  order_ties(sorted, spare, length, 0, length, fair_rounds(length));
  return sorted;
}

void fuseline_sort(const void* keys, int64_t key_bytes, int64_t key_stride, int64_t length,
                   int64_t* positions, int64_t position_stride, int64_t count, int64_t* scratch,
                   int64_t method) {
  if (count == 0) return;
  const KeyRow row = {keys, key_bytes == sizeof(int64_t), key_stride, length};
  const bool is_top = method == kFuselineTop || method == kFuselineUnorderedTop;
  const bool uses_heap = is_top && count * kFuselineHeapRatio <= length;
  Ranked* const entries = (Ranked*)scratch;
  load_ranked(row, uses_heap ? count : length, entries);

  const Ranked* found = entries;
  Ranked* const last_wanted = entries + count - 1;
  if (uses_heap) {
    sort_by_heap(entries, count, row);
  } else if (is_top) {
    select_by_splitting(entries, last_wanted, entries + length);
    if (method == kFuselineTop && count > 1)
      sort_by_splitting(entries, last_wanted, fair_rounds(count - 1));
  } else if (method == kFuselineSelect) {
    select_by_pivots(entries, last_wanted, entries + length);
  } else {
    found = sort_row(row, entries, method == kFuselineStable);
  }
  for (int64_t index = 0; index < count; ++index)
    positions[index * position_stride] = found[index].position;
}
