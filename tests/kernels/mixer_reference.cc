#include "tests/kernels/mixer_reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace mekong::kernels {
namespace {

using Vector = std::vector<double>;

double Dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}
double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double Silu(double x) { return x * Sigmoid(x); }
double Softplus(double x) { return x > 30 ? x : std::log1p(std::exp(x)); }

Vector Scaled(Vector x, double factor) {
  for (double& value : x) value *= factor;
  return x;
}

void AddScaled(Vector& sum, const Vector& x, double factor) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * x[i];
}

// Heads are counted through the whole row: queries, gates, keys, values.
Vector Head(const AttentionLayer& layer, const std::vector<float>& row, int head) {
  return {row.begin() + head * layer.head_size, row.begin() + (head + 1) * layer.head_size};
}

Vector NormAndRotate(const AttentionLayer& layer, Vector x, const std::vector<float>& norm, int position) {
  const double scale = 1 / std::sqrt(Dot(x, x) / x.size() + layer.epsilon);
  for (size_t i = 0; i < norm.size(); ++i) x[i] *= scale * norm[i];
  const std::vector<float> rotation = layer.Rotation(position);
  for (int i = 0, n = layer.rotated_pairs; i < n; ++i) {
    const double low = x[i], high = x[i + n], cosine = rotation[i], sine = rotation[i + n];
    x[i] = low * cosine - high * sine;
    x[i + n] = high * cosine + low * sine;
  }
  return x;
}

Vector Convolved(const GdnLayer& layer, const Rows& sequence, int token, int column) {
  Vector x(kGdnHeadSize);
  for (int i = 0; i < kGdnHeadSize; ++i) {
    for (int back = 0; back < kConvTaps && back <= token; ++back) {
      const double weight = layer.conv[(kConvTaps - 1 - back) * layer.channels() + column + i];
      x[i] += weight * sequence[token - back][column + i];
    }
    x[i] = Silu(x[i]);
  }
  return x;
}

// One token's update of `state`, which is [value][key], and what its query then reads.
Vector DeltaRule(const GdnLayer& layer, const Rows& sequence, int token, int head, GdnMistake mistake,
                 std::vector<Vector>& state) {
  using enum GdnMistake;
  const auto unit = [&](int column) {
    const Vector x = Convolved(layer, sequence, token, column);
    const double squares = Dot(x, x);
    return Scaled(x,
                  1 / (mistake == kEpsilonOnLength ? std::sqrt(squares) + 1e-6 : std::sqrt(squares + 1e-6)));
  };
  const int key_head = mistake == kTiledKeyHeads ? head % layer.heads.shared_heads
                                                 : (layer.heads.offset + head) / layer.heads.group;
  Vector q = unit(layer.q(key_head)), k = unit(layer.k(key_head));
  if (mistake == kKeysBeforeQueries) std::swap(q, k);
  const Vector v = Convolved(layer, sequence, token, layer.v(head));
  const double a = sequence[token][layer.a(head)], b = sequence[token][layer.b(head)];
  const double beta = mistake == kNoBeta ? 1 : Sigmoid(b);
  const double decay = std::exp(-std::exp(layer.a_log[head]) * Softplus(a + layer.dt_bias[head]));

  Vector out(kGdnHeadSize);
  for (int i = 0; i < kGdnHeadSize; ++i) {
    const double recalled = Dot(state[i], k) * (mistake == kRecallBeforeDecay ? 1 : decay);
    state[i] = Scaled(std::move(state[i]), decay);
    AddScaled(state[i], k, beta * (v[i] - recalled));
    out[i] = Dot(state[i], q) / std::sqrt(kGdnHeadSize);
  }
  return out;
}

}  // namespace

std::vector<float> AttentionLayer::Rotation(int position) const {
  std::vector<float> row(2 * rotated_pairs);
  for (int i = 0; i < rotated_pairs; ++i) {
    const double angle = position * std::pow(1000.0, -1.0 * i / rotated_pairs), magnitude = 1.1;
    row[i] = magnitude * std::cos(angle);
    row[rotated_pairs + i] = magnitude * std::sin(angle);
  }
  return row;
}

Rows ReferenceAttention(const AttentionLayer& layer, const Rows& sequence, int first_row) {
  const HeadMap& heads = layer.heads;
  const int tokens = sequence.size();
  Rows out(tokens - first_row);
  for (int head = 0; head < heads.heads; ++head) {
    const int key_head = (layer.gated ? 2 : 1) * heads.heads + (heads.offset + head) / heads.group;
    std::vector<Vector> keys, values;
    for (int t = 0; t < tokens; ++t) {
      keys.push_back(NormAndRotate(layer, Head(layer, sequence[t], key_head), layer.k_norm, t));
      for (double& x : keys.back()) x = ToFloat(ToBf16(x));
      values.push_back(Head(layer, sequence[t], key_head + heads.shared_heads));
    }
    for (int t = first_row; t < tokens; ++t) {
      const Vector query = NormAndRotate(layer, Head(layer, sequence[t], head), layer.q_norm, t);
      Vector sum(layer.head_size);
      double total = 0;
      for (int key = layer.first_key; key < (layer.causal ? t + 1 : tokens); ++key) {
        const double weight = std::exp(Dot(query, keys[key]) / std::sqrt(layer.head_size));
        AddScaled(sum, values[key], weight);
        total += weight;
      }
      for (int i = 0; i < layer.head_size; ++i) {
        const double gate =
            layer.gated ? Sigmoid(sequence[t][(heads.heads + head) * layer.head_size + i]) : 1;
        out[t - first_row].push_back(total > 0 ? gate * sum[i] / total : 0);
      }
    }
  }
  return out;
}

Rows ReferenceGatedDelta(const GdnLayer& layer, const Rows& sequence, GdnMistake mistake) {
  const int heads = layer.heads.heads;
  std::vector states(heads, std::vector(kGdnHeadSize, Vector(kGdnHeadSize)));
  Rows out(sequence.size());
  for (size_t t = 0; t < sequence.size(); ++t) {
    std::vector<Vector> read;
    double all_squares = 0;
    for (int head = 0; head < heads; ++head) {
      read.push_back(DeltaRule(layer, sequence, t, head, mistake, states[head]));
      all_squares += Dot(read[head], read[head]);
    }
    for (int head = 0; head < heads; ++head) {
      const double squares =
          mistake == GdnMistake::kNormOverAllHeads ? all_squares / heads : Dot(read[head], read[head]);
      const double scale = 1 / std::sqrt(squares / kGdnHeadSize + layer.epsilon);
      for (int i = 0; i < kGdnHeadSize; ++i) {
        out[t].push_back(read[head][i] * scale * layer.norm[i] * Silu(sequence[t][layer.z(head) + i]));
      }
    }
  }
  return out;
}

}  // namespace mekong::kernels
