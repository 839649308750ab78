mekong_library(kernels_cpu
  SOURCES
    add_norm.cc
    attention.cc
    block_product.cc
    context.cc
    cutoff.cc
    device.cc
    embed.cc
    experts.cc
    gdn_decode.cc
    gdn_prefill.cc
    host.cc
    integer_panel.cc
    packed_weight.cc
    panel.cc
    products.cc
    rounded_rows.cc
    sampling.cc
    thread_pool.cc
    vision.cc
  DEPS hwy::hwy mekong_kernels_cpu_integers)

# That leaves SSE2, AVX2, AVX-512 and AVX-512 with bf16 on x86, and NEON with and without bf16 on Arm.
set(targets "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_SPR|HWY_AVX10_2|HWY_NEON|HWY_ALL_SVE)")
target_compile_definitions(mekong_kernels_cpu PUBLIC ${targets})

# Products of bytes need no bf16, but gain from the dot products that Intel's AVX-512 shares with AMD's.
string(REPLACE HWY_AVX3_DL HWY_AVX3_ZEN4 integer_targets ${targets})
mekong_library(kernels_cpu_integers SOURCES integer_product.cc DEPS hwy::hwy)
target_compile_definitions(mekong_kernels_cpu_integers PRIVATE ${integer_targets})
