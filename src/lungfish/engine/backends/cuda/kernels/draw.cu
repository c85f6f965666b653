// Draws a token from each row of logits, as sampling.py does. MLX would compile that for a minute, and then sort.
// Logits are float32 if WIDE, and otherwise bfloat16. EACH_ROW(F) is F(0) F(1) ..., once for each row that a launch can
// take. With LISTED_KEYS it has none, and a row's key is the one that it has `chosen` from a list.
// A block takes a row, and finds by bisection the lowest logit that top_k and top_p leave.
#include <prelude.cuh>

constexpr int THREADS = 1024;
constexpr int SHORTLIST = 2048;
constexpr float WHOLE = 0x1p40f;  // The best token's weight. Weights are integers, so that no sum depends on its order.

using Total = unsigned long long;

struct Rules {
  float scale, noise, top_k, top_p, widest;
  unsigned multiplier, addend;
};

// A rank is an integer that sorts in the same order as its logit.
inline unsigned rank_of(unsigned bits) { return bits >> 31 ? ~bits : bits | 1u << 31; }
inline float logit_of(unsigned rank) { return __uint_as_float(rank >> 31 ? rank & ~(1u << 31) : ~rank); }

// Gives every thread the result.
template <class Combine>
inline Total over_block(Total value, Combine combine) {
  __shared__ Total shares[THREADS / 32];
  const auto over_warp = [&] {
#pragma unroll
    for (int lane = 1; lane < 32; lane *= 2) value = combine(value, __shfl_xor_sync(~0u, value, lane));
  };
  over_warp();
  __syncthreads();
  if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32] = value;
  __syncthreads();
  value = shares[threadIdx.x % 32];
  over_warp();
  return value;
}
inline Total sum_over_block(Total value) { return over_block(value, [](Total a, Total b) { return a + b; }); }

// The token with the highest rank, and the lowest of those that tie.
struct Best {
  Total packed = 0;

  void consider(unsigned rank, unsigned token) { packed = max(packed, Total(rank) << 32 | ~token); }
  Best of_block() const { return {over_block(packed, [](Total a, Total b) { return max(a, b); })}; }
  unsigned rank() const { return packed >> 32; }
  unsigned token() const { return ~unsigned(packed); }
};

// The highest rank that is `enough`, given that every lower one is. Its last 16 bits mean nothing in bfloat16.
template <class Enough>
inline unsigned highest(Enough enough) {
  unsigned rank = 0;
  for (int bit = 31; bit >= (WIDE ? 0 : 16); bit--)
    if (enough(rank | 1u << bit)) rank |= 1u << bit;
  return WIDE || rank >> 31 ? rank : rank | 0xffff;
}

inline float gumbel(unsigned token, const Rules& rules) {
  unsigned bits = token * rules.multiplier + rules.addend;
  bits = (bits ^ bits >> 16) * 0x7feb352d;
  bits = (bits ^ bits >> 15) * 0x846ca68b;
  return -logf(-log1pf(-(float(bits ^ bits >> 16) + 0.5f) * float(HASH_TO_FRACTION)));
}

#define PARAMETERS(i) , unsigned multiplier##i, unsigned addend##i
#define TAKE(i) if (blockIdx.x == i) rules.multiplier = multiplier##i, rules.addend = addend##i;

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const void* logits, const float* settings,
                                                             const int2* keys, const int* chosen, unsigned* out,
                                                             int vocabulary, int first_row EACH_ROW(PARAMETERS)) {
  wait_for_inputs();
  const size_t row = first_row + blockIdx.x;
  settings += 5 * row;
  Rules rules = {settings[0], settings[1], settings[2], settings[3], settings[4]};
  EACH_ROW(TAKE)
  if (LISTED_KEYS) rules.multiplier = keys[chosen[row]].x, rules.addend = keys[chosen[row]].y;
  const auto each_token = [&](auto visit) {
#pragma unroll 16
    for (int token = threadIdx.x; token < vocabulary; token += THREADS) {
      const size_t at = row * vocabulary + token;
      visit(rank_of(WIDE ? __ldg((const unsigned*)logits + at) : unsigned(__ldg((const bf16*)logits + at)) << 16), token);
    }
  };
  Best own;
  each_token([&](unsigned rank, int token) { own.consider(rank, token); });
  const Best best = own.of_block();
  if (threadIdx.x == 0) out[blockIdx.x] = best.token();
  if (rules.noise == 0) return;
  const auto gap_of = [&](unsigned rank) { return (logit_of(best.rank()) - logit_of(rank)) * rules.scale; };

  // k threads each have a logit at or above the kth highest of their maxima, so that is a floor for the top k.
  const bool limited = rules.top_k < vocabulary;
  const int top_k = limited ? rules.top_k : vocabulary;
  __shared__ int2 shortlist[SHORTLIST];
  __shared__ int listed;
  if (threadIdx.x == 0) listed = 0;
  const unsigned least = highest([&](unsigned rank) { return __syncthreads_count(own.rank() >= rank) >= top_k; });
  const auto contends = [&](unsigned rank) { return rank >= least && gap_of(rank) <= REACH; };
  each_token([&](unsigned rank, int token) {
    if (!contends(rank)) return;
    if (const int slot = atomicAdd(&listed, 1); slot < SHORTLIST) shortlist[slot] = {int(rank), token};
  });
  __syncthreads();
  const auto each_contender = [&](auto visit) {
    if (listed > SHORTLIST) each_token([&](unsigned rank, int token) { if (contends(rank)) visit(rank, token); });
    else for (int slot = threadIdx.x; slot < listed; slot += THREADS) visit(shortlist[slot].x, shortlist[slot].y);
  };
  const auto total_from = [&](unsigned lowest, auto worth) {
    Total total = 0;
    each_contender([&](unsigned rank, int) { total += rank >= lowest ? worth(rank) : 0; });
    return sum_over_block(total);
  };
  const auto one = [](unsigned) { return Total(1); };
  const auto weight = [&](unsigned rank) { return Total(__expf(-gap_of(rank)) * WHOLE); };

  unsigned lowest = listed > top_k ? highest([&](unsigned rank) { return total_from(rank, one) >= top_k; }) : 0;
  if (rules.top_p < 1) {
    // top_p is a share of the k best, without those that only tie with the last.
    const Total ties = lowest ? (total_from(lowest, one) - top_k) * weight(lowest) : 0;
    const Total wanted = max(Total(1), Total(double(rules.top_p) * (total_from(lowest, weight) - ties)));
    lowest = max(lowest, highest([&](unsigned rank) { return total_from(rank, weight) >= wanted; }));
  }

  Best drawn;
  each_contender([&](unsigned rank, int token) {
    if (rank >= lowest && gap_of(rank) <= rules.widest)
      drawn.consider(rank_of(__float_as_uint(gumbel(token, rules) - gap_of(rank))), token);
  });
  drawn = drawn.of_block();
  if (threadIdx.x == 0 && drawn.packed) out[blockIdx.x] = drawn.token();
}
