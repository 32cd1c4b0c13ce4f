// The exponential, and the activation functions that are built on it.
#pragma once

#include <cmath>

#include "simd/simd.h"

namespace chitu {

// The coefficients start with the highest power's.
template <class... Rest>
CHITU_INLINE Floats polynomial(Floats x, float highest, Rest... rest) {
  Floats p = splat(highest);
  return ((p = multiply_add(p, x, splat(rest))), ...);
}

// 2^x for x <= 0, to a relative error of 2e-7; or if rough, 1e-4, which bfloat16 doesn't show. It
// is exactly 1 at 0, and 0 below -100, so that no subnormal number slows the arithmetic that
// follows.
template <bool kRough = false>
CHITU_INLINE Floats exp2(Floats x) {
  const Floats shifted = x + 0x1.8p23f;  // leaves round(x) in the low bits
  const Floats f = x - (shifted - 0x1.8p23f);
  const Floats p = kRough ? polynomial(f, 5.5008744e-2f, 2.4221113e-1f, 6.9328297e-1f, 1.0f)
                          : polynomial(f, 1.3264727e-3f, 9.6715129e-3f, 5.5507336e-2f,
                                       2.4022242e-1f, 6.9314698e-1f, 1.0f);
  return x < -100.0f ? Floats{} : p * Floats((Words(shifted) + 127) << 23);
}

CHITU_INLINE Floats sigmoid(Floats x) {
  const Floats decay = exp2(max(x, -x) * -kLog2E);  // e^-|x|
  return (x < 0.0f ? decay : splat(1)) / (1.0f + decay);
}

CHITU_INLINE Floats tanh(Floats x) {
  const Floats size = max(x, -x), decay = exp2(size * (-2 * kLog2E));
  const Floats far = (1.0f - decay) / (1.0f + decay);
  // Near 0 that subtraction loses digits, so Taylor's series takes over.
  const Floats near = x * polynomial(x * x, 62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f);
  return size < 0.3f ? near : x < 0.0f ? -far : far;
}

// The normal distribution function, to 2e-7: Abramowitz and Stegun's formula 7.1.26.
CHITU_INLINE Floats normal_cdf(Floats x) {
  const Floats t = 1.0f / multiply_add(max(x, -x), splat(0.3275911f * 0.70710678f), splat(1));
  const Floats series =
      t * polynomial(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f);
  const Floats tail = 0.5f * series * exp2(x * x * (-0.5f * kLog2E));
  return x < 0.0f ? tail : 1.0f - tail;
}

inline float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

template <Activation kActivation>
CHITU_INLINE Floats activate(Floats x) {
  if constexpr (kActivation == Activation::sigmoid) return sigmoid(x);
  if constexpr (kActivation == Activation::relu2) return x < 0.0f ? Floats{} : x * x;
  if constexpr (kActivation == Activation::swiglu_oai) return x * sigmoid(1.702f * x);
  if constexpr (kActivation == Activation::silu) return x * sigmoid(x);
  if constexpr (kActivation == Activation::gelu) return x * normal_cdf(x);
  if constexpr (kActivation == Activation::gelu_tanh) {  // (1 + tanh(u)) / 2 = sigmoid(2u)
    return x * sigmoid(1.5957691216f * x * multiply_add(x * x, splat(0.044715f), splat(1)));
  }
  return x;
}

// What is activated is first clamped to at most `limit`.
template <Activation kActivation>
CHITU_INLINE Floats activate(Floats x, Floats limit) {
  return activate<kActivation>(x > limit ? limit : x);
}

// The same, times `up`, which is clamped on both sides.
template <Activation kActivation>
CHITU_INLINE Floats activate(Floats gate, Floats up, Floats limit) {
  up = up > limit ? limit : up < -limit ? -limit : up;
  if constexpr (kActivation == Activation::swiglu_oai) up += 1.0f;
  return up * activate<kActivation>(gate, limit);
}

// Calls f<activation>().
template <class F>
CHITU_INLINE void with_activation(Activation activation, const F& f) {
  switch (activation) {
    case Activation::none:
      return f.template operator()<Activation::none>();
    case Activation::sigmoid:
      return f.template operator()<Activation::sigmoid>();
    case Activation::silu:
      return f.template operator()<Activation::silu>();
    case Activation::gelu:
      return f.template operator()<Activation::gelu>();
    case Activation::gelu_tanh:
      return f.template operator()<Activation::gelu_tanh>();
    case Activation::relu2:
      return f.template operator()<Activation::relu2>();
    case Activation::swiglu_oai:
      return f.template operator()<Activation::swiglu_oai>();
  }
}

}  // namespace chitu
