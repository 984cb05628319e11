// The entry points that XLA calls. Python has checked the shapes.
#include "attention.h"
#include "products.h"

extern "C" XLA_FFI_Error* mdlm_products(XLA_FFI_CallFrame* frame) {
  Call call(frame);
  if (call.answered_query()) return nullptr;
  switch (call.input(1).dtype) {
    case XLA_FFI_DataType_S8: products<Int8>(call); break;
    case XLA_FFI_DataType_BF16: products<BFloat16>(call); break;
    default: products<Float32>(call);
  }
  return nullptr;
}

extern "C" XLA_FFI_Error* mdlm_attention(XLA_FFI_CallFrame* frame) {
  if (Call call(frame); !call.answered_query()) attention(call);
  return nullptr;
}

// Reads the rows [B, L] of a bfloat16 table [V, D], as float32.
extern "C" XLA_FFI_Error* mdlm_lookup(XLA_FFI_CallFrame* frame) {
  Call call(frame);
  if (call.answered_query()) return nullptr;
  const Index count = call.input(1).dims[0] * call.input(1).dims[1], size = call.input(0).dims[1];
  for (Index i = 0; i < count; i++) {
    const uint16_t* from = call.data<uint16_t>(0) + call.data<int32_t>(1)[i] * size;
    for (Index j = 0; j < size; j++) call.result<uint32_t>(0)[i * size + j] = uint32_t{from[j]} << 16;
  }
  return nullptr;
}

// Returns the mean of each row of [N, D], where the lanes divide D.
extern "C" XLA_FFI_Error* mdlm_means(XLA_FFI_CallFrame* frame) {
  Call call(frame);
  if (call.answered_query()) return nullptr;
  const Index rows = call.input(0).dims[0], size = call.input(0).dims[1];
  for (Index row = 0; row < rows; row++) {
    Floats sum = {};
    for (Index i = 0; i < size; i += kLanes) sum += read<Floats>(call.data<float>(0) + row * size + i);
    call.result<float>(0)[row] = folded<4, float>(sum)[0] / size;
  }
  return nullptr;
}
