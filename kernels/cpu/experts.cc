// Rows are sorted by expert, so that each expert's weights are read once however many rows chose it.
#include "kernels/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/cpu/products.h"
#include "kernels/cpu/run.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/experts.cc"
#include "hwy/foreach_target.h"
// After foreach_target.h.
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace mekong::kernels::cpu::HWY_NAMESPACE {
namespace {

void WeightedSum(const float* const* terms, const float* weights, int count, int columns, Bf16* out) {
  for (int column = 0; column < columns; column += kLanes) {
    Floats sum = Splat(0);
    for (int i = 0; i < count; ++i) sum = hn::MulAdd(Splat(weights[i]), Get(terms[i] + column), sum);
    Put(sum, out + column);
  }
}

}  // namespace
}  // namespace mekong::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mekong::kernels::cpu {
namespace {

HWY_EXPORT(WeightedSum);

// A row's experts on this rank, best first.
struct Route {
  int count;
  int experts[kMaxExpertsPerToken];  // counted from first_expert
  int places[kMaxExpertsPerToken];   // among the rows sorted by expert
  float weights[kMaxExpertsPerToken];
};

Route Choose(const Experts& op, const float* logits) {
  const int experts = op.router.columns - 1;
  int best[kMaxExpertsPerToken + 1] = {};
  for (int expert = 0; expert < experts; ++expert) {
    int rank = std::min(expert, op.per_token);
    for (; rank > 0 && logits[expert] > logits[best[rank - 1]]; --rank) best[rank] = best[rank - 1];
    best[rank] = expert;
  }

  const auto share = [&](int expert) { return std::exp(logits[expert] - logits[best[0]]); };
  float total = 0;
  for (int i = 0; i < (op.renormalize ? op.per_token : experts); ++i)
    total += share(op.renormalize ? best[i] : i);

  Route route = {};
  for (const int expert : std::span(best, op.per_token)) {
    if (expert < op.first_expert || expert >= op.first_expert + op.up.shape.count) continue;
    route.experts[route.count] = expert - op.first_expert;
    route.weights[route.count++] = share(expert) / total;
  }
  return route;
}

// Fills in the routes' places. Returns where each expert's rows start, and then where the last one's end.
std::vector<int> SortByExpert(std::span<Route> routes, int experts) {
  std::vector<int> starts(experts + 1);
  for (Route& route : routes) {
    for (int i = 0; i < route.count; ++i) route.places[i] = starts[route.experts[i]]++;
  }
  std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0);
  for (Route& route : routes) {
    for (int i = 0; i < route.count; ++i) route.places[i] += starts[route.experts[i]];
  }
  return starts;
}

// The products of a set of SwiGLU networks.
class Networks {
 public:
  explicit Networks(Context& context) : context_(context) {}

  // `rows` is as in Product.
  void Add(Matrix<const Bf16> in, const int* rows, const Weight& up, const Weight& down, int matrix,
           Matrix<float> out) {
    const Matrix<Bf16> hidden = context_.shared().Take<Bf16>(out.rows, up.shape.outputs());
    ups_.push_back({.in = in, .weight = up, .matrix = matrix, .out = hidden, .rows = rows});
    downs_.push_back({hidden, down, matrix, out});
  }
  void Run() {
    Multiply(ups_, context_);
    Multiply(downs_, context_);
  }

 private:
  Context& context_;
  std::vector<Product> ups_;
  std::vector<Product> downs_;
};

}  // namespace

void Run(const Experts& op, Context& context) {
  const int rows = op.out.rows, columns = op.out.columns;
  Scratch& scratch = context.shared();
  const std::span routes(scratch.Take<Route>(rows), rows);
  context.ParallelFor(rows, [&](int row, Scratch&) { routes[row] = Choose(op, op.router[row]); });
  const std::vector<int> starts = SortByExpert(routes, op.up.shape.count);

  int* sorted = scratch.Take<int>(starts.back());
  for (int row = 0; row < rows; ++row) {
    for (const int place : std::span(routes[row].places, routes[row].count)) sorted[place] = row;
  }

  const bool has_shared = op.shared_up.shape.rows > 0 && op.shared_up.shape.count > 0;
  const Matrix<float> routed = scratch.Take<float>(starts.back(), columns);
  const Matrix<float> shared = scratch.Take<float>(rows, columns);
  Networks networks(context);
  if (has_shared) networks.Add(op.in, nullptr, op.shared_up, op.shared_down, 0, shared);
  for (int expert = 0; expert < op.up.shape.count; ++expert) {
    const int first = starts[expert], count = starts[expert + 1] - first;
    if (count > 0) networks.Add(op.in, sorted + first, op.up, op.down, expert, routed.Rows(first, count));
  }
  networks.Run();

  context.ParallelFor(rows, [&](int row, Scratch&) {
    const Route& route = routes[row];
    const float* terms[kMaxExpertsPerToken + 1];
    float weights[kMaxExpertsPerToken + 1];
    for (int i = 0; i < route.count; ++i) {
      terms[i] = routed[route.places[i]];
      weights[i] = route.weights[i];
    }
    terms[route.count] = shared[row];
    weights[route.count] = 1 / (1 + std::exp(-op.router[row][op.router.columns - 1]));
    HWY_DYNAMIC_DISPATCH(WeightedSum)(terms, weights, route.count + has_shared, columns, op.out[row]);
  });
}

}  // namespace mekong::kernels::cpu
#endif
