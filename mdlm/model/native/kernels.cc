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
