mekong_library(kernels_cpu
  SOURCES
    add_norm.cc
    attention.cc
    context.cc
    cutoff.cc
    device.cc
    embed.cc
    experts.cc
    gdn_decode.cc
    gdn_prefill.cc
    host.cc
    integer_panel.cc
    integer_product.cc
    packed_weight.cc
    panel.cc
    products.cc
    rounded_rows.cc
    sampling.cc
    thread_pool.cc
    vision.cc
  DEPS hwy::hwy)

# That leaves SSE2, AVX2, AVX-512 and AVX-512 with bf16 on x86, and NEON with and without bf16 on Arm.
target_compile_definitions(mekong_kernels_cpu PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_SPR|HWY_AVX10_2|HWY_NEON|HWY_ALL_SVE)")
