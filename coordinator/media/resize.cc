#include "coordinator/media/resize.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace mekong::coordinator {
namespace {

// Keys' kernel with a = -0.5.
double Cubic(double x) {
  x = std::abs(x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

// How each output along one axis is made from a run of inputs.
class Filter {
 public:
  struct Taps {
    int first;
    std::vector<int16_t> weights;
  };

  Filter(int inputs, int outputs) {
    const double step = 1.0 * inputs / outputs, stretch = std::max(step, 1.0);
    std::vector<std::vector<double>> exact(outputs);
    double largest = 0;
    for (int output = 0; output < outputs; ++output) {
      const double centre = step * (output + 0.5);
      const int first = std::max<int>(std::floor(centre - 2 * stretch + 0.5), 0);
      const int end = std::min<int>(std::floor(centre + 2 * stretch + 0.5), inputs);
      std::vector<double>& weights = exact[output];
      for (int input = first; input < end; ++input)
        weights.push_back(Cubic((input - centre + 0.5) / stretch));
      const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
      for (double& weight : weights) largest = std::max(largest, weight /= total);
      taps_.push_back({first});
    }
    while (bits_ < kMaxBits && std::round(std::ldexp(largest, bits_ + 1)) <= INT16_MAX) ++bits_;
    for (int output = 0; output < outputs; ++output) {
      for (const double weight : exact[output])
        taps_[output].weights.push_back(std::round(std::ldexp(weight, bits_)));
    }
  }

  const Taps& operator[](int output) const { return taps_[output]; }
  int bits() const { return bits_; }

 private:
  static constexpr int kMaxBits = 22;

  std::vector<Taps> taps_;
  int bits_ = 1;  // after the weights' binary point
};

uint8_t ToLevel(int32_t sum, int bits) { return std::clamp((sum + (1 << (bits - 1))) >> bits, 0, 255); }

Picture ResizeAcross(const Picture& in, int width) {
  const Filter filter(in.width, width);
  const int bits = filter.bits();
  Picture out({width, in.height});
  uint8_t* to = out.Row(0);
  for (int y = 0; y < in.height; ++y) {
    for (int x = 0; x < width; ++x) {
      const uint8_t* from = in.Row(y) + filter[x].first * Picture::kChannels;
      int32_t red = 0, green = 0, blue = 0;
      for (const int16_t weight : filter[x].weights) {
        red += weight * *from++;
        green += weight * *from++;
        blue += weight * *from++;
      }
      *to++ = ToLevel(red, bits);
      *to++ = ToLevel(green, bits);
      *to++ = ToLevel(blue, bits);
    }
  }
  return out;
}

Picture ResizeDown(const Picture& in, int height) {
  const Filter filter(in.height, height);
  Picture out({in.width, height});
  std::vector<int32_t> sums(in.width * Picture::kChannels);
  for (int y = 0; y < height; ++y) {
    std::ranges::fill(sums, 0);
    int row = filter[y].first;
    for (const int16_t weight : filter[y].weights) {
      const uint8_t* from = in.Row(row++);
      for (int32_t& sum : sums) sum += weight * *from++;
    }
    std::ranges::transform(sums, out.Row(y),
                           [bits = filter.bits()](int32_t sum) { return ToLevel(sum, bits); });
  }
  return out;
}

}  // namespace

Picture Resize(Picture picture, Extent extent) {
  // A tall frame in a list of wide ones would otherwise take the larger of both sides on its way.
  if (picture.height > 2 * extent.height && extent.width > 2 * picture.width)
    picture = ResizeDown(picture, extent.height);
  if (picture.width != extent.width) picture = ResizeAcross(picture, extent.width);
  if (picture.height != extent.height) picture = ResizeDown(picture, extent.height);
  return picture;
}

}  // namespace mekong::coordinator
