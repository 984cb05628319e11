// What a kernel needs of XLA: its arguments, scratch memory and the thread pool.
// This uses the C interface, since the C++ one takes several times as long to compile.
#pragma once

#include <immintrin.h>
#include <sched.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#include "xla/ffi/api/c_api.h"

using Index = int64_t;

inline Index least(Index a, Index b) { return a < b ? a : b; }
inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// Memory that each thread keeps between calls.
class Scratch {
 public:
  ~Scratch() { std::free(data_); }

  template <class T>
  T* get(Index count) {
    if (Index bytes = 64 * ceil_div(count * sizeof(T), 64); bytes > bytes_) {
      std::free(data_);
      data_ = std::aligned_alloc(64, bytes_ = bytes);
    }
    return static_cast<T*>(data_);
  }

 private:
  void* data_ = nullptr;
  Index bytes_ = 0;
};

class Call {
 public:
  explicit Call(XLA_FFI_CallFrame* frame) : frame_(frame) {}

  // XLA first calls a handler only to ask for its version. Returns whether this is that call.
  bool answered_query() const {
    XLA_FFI_Extension_Base* extension = frame_->extension_start;
    if (!extension || extension->type != XLA_FFI_Extension_Metadata) return false;
    XLA_FFI_Metadata* about = reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
    about->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                          XLA_FFI_API_MINOR};
    about->traits = 0;
    about->state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
    return true;
  }

  Index inputs() const { return frame_->args.size; }
  Index outputs() const { return frame_->rets.size; }
  XLA_FFI_Buffer& input(Index i) const { return *static_cast<XLA_FFI_Buffer*>(frame_->args.args[i]); }
  XLA_FFI_Buffer& output(Index i) const { return *static_cast<XLA_FFI_Buffer*>(frame_->rets.rets[i]); }
  template <class T>
  const T* data(Index i) const { return static_cast<T*>(input(i).data); }
  template <class T>
  T* result(Index i) const { return static_cast<T*>(output(i).data); }

  Index threads() const {
    int64_t count = 1;
    XLA_FFI_ThreadPool_NumThreads_Args args = {XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE,
                                               nullptr, frame_->ctx, &count};
    return succeeded(frame_->api->XLA_FFI_ThreadPool_NumThreads(&args)) ? count : 1;
  }

  // Runs `task(i)` for each i below `count`. Each thread has a run of consecutive tasks, which
  // keeps its reads in order, and then takes from the others' runs. The caller takes tasks too, and
  // waits only for those that another thread has begun, so a busy pool cannot block it.
  template <class Task>
  void parallel(Index count, const Task& task) const {
    constexpr Index kMostThreads = 64;
    struct Job {
      const Task* task;
      Index count, workers;
      std::atomic<Index> owners, joined{0}, done{0};
      struct alignas(64) {
        std::atomic<Index> taken{0};
      } runs[kMostThreads];

      void work() {
        Index finished = 0;
        for (Index own = joined++, turn = 0; turn < workers; turn++) {
          const Index run = (own + turn) % workers, end = count * (run + 1) / workers;
          for (Index i; (i = count * run / workers + runs[run].taken++) < end; finished++) (*task)(i);
        }
        done += finished;
      }
      void release() {
        if (--owners == 0) delete this;
      }
    };
    const Index workers = least(least(count, threads()), kMostThreads);
    if (workers <= 1) {
      for (Index i = 0; i < count; i++) task(i);
      return;
    }
    Job* job = new Job{&task, count, workers, workers};
    XLA_FFI_Task* help = [](void* job) {
      static_cast<Job*>(job)->work();
      static_cast<Job*>(job)->release();
    };
    XLA_FFI_ThreadPool_Schedule_Args args = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr,
                                             frame_->ctx, help, job};
    for (Index i = 1; i < workers; i++)
      if (!succeeded(frame_->api->XLA_FFI_ThreadPool_Schedule(&args))) job->owners--;
    job->work();
    for (int spins = 0; job->done < count; spins++) spins < 4096 ? _mm_pause() : void(sched_yield());
    job->release();
  }

 private:
  bool succeeded(XLA_FFI_Error* error) const {
    XLA_FFI_Error_Destroy_Args args = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
    if (error) frame_->api->XLA_FFI_Error_Destroy(&args);
    return !error;
  }

  XLA_FFI_CallFrame* frame_;
};
