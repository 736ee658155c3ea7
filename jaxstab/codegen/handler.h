// The FFI handler that XLA calls on a CPU. Its first argument is the table that `_by_kernel` in
// call.py builds, whose first entry is the number of runs.

// Threads take runs from one atomic counter. The calling thread waits only for runs that have been
// started, so a busy pool cannot stall it. The last thread to leave frees this struct.
struct Shared { XLA_FFI_CallFrame* frame; int runs, taken, done, users; };
static int add(int& counter, int step) { return __atomic_fetch_add(&counter, step, __ATOMIC_ACQ_REL); }
static void* data(void* buffer) { return ((XLA_FFI_Buffer*)buffer)->data; }

static bool work(Shared* shared) {
  float* memory = (float*)aligned_alloc(64, 4 * (size_t)WORDS);
  for (int run; memory && (run = add(shared->taken, 1)) < shared->runs; add(shared->done, 1)) {
    void* given[ARGUMENTS + 1];
    for (int n = 0; n <= ARGUMENTS; n++) given[n] = data(shared->frame->args.args[n]);
    kernel::fit(run, given, (float*)data(shared->frame->rets.rets[0]), memory);
  }
  free(memory);
  return memory;
}
static void leave(Shared* shared) { if (add(shared->users, -1) == 1) free(shared); }
static void help(void* shared) { work((Shared*)shared); leave((Shared*)shared); }

extern "C" XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* about = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    about->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, 0, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    about->traits = 0;
    return 0;
  }
  const XLA_FFI_Api* api = frame->api;
  const auto failed = [=](XLA_FFI_Error* error) {
    XLA_FFI_Error_Destroy_Args destroy = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, 0, error};
    if (error) api->XLA_FFI_Error_Destroy(&destroy);
    return error != 0;
  };
  XLA_FFI_Error_Create_Args full = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, 0,
      "There is no memory for the state of a run.", XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
  Shared* shared = (Shared*)malloc(sizeof(Shared));
  if (!shared) return api->XLA_FFI_Error_Create(&full);
  *shared = {frame, *(int*)data(frame->args.args[0]), 0, 0, 1};

  int64_t threads = 1;
  XLA_FFI_ThreadPool_NumThreads_Args count = {XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, 0, frame->ctx, &threads};
  XLA_FFI_ThreadPool_Schedule_Args task = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, 0, frame->ctx, help, shared};
  if (failed(api->XLA_FFI_ThreadPool_NumThreads(&count))) threads = 1;
  for (int k = 1; k < threads && k < shared->runs; k++) {
    add(shared->users, 1);
    if (failed(api->XLA_FFI_ThreadPool_Schedule(&task))) add(shared->users, -1);
  }
  const bool worked = work(shared);
  const int started = kernel::smaller(add(shared->taken, shared->runs), shared->runs);
  while (add(shared->done, 0) < started) usleep(20);
  leave(shared);
  return worked ? 0 : api->XLA_FFI_Error_Create(&full);
}
