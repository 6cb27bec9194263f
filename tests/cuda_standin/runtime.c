/* A stand-in for the CUDA runtime, which a CUDA build of torch loads through LD_PRELOAD.
 *
 * It makes mistakes of ordering visible. Each stream is a thread, every copy lands late, and a test can hold a stream
 * for as long as it likes. The host cannot touch a device address: its bytes lie SPAN further on. Kernels cannot run,
 * so a launch fails. Whatever is not defined here reaches the real runtime, which finds no driver and fails too.
 *
 * Like the real runtime, it makes a context on the calling thread's current device in almost every call. One lock
 * guards all state. Streams are never freed, so an event can name a position in one. */
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { DEVICES = 4, MAX_STREAMS = 1024, MAX_PINNED = 4096, COPY_MICROSECONDS = 5000, GARBAGE = 0x55 };
enum { OK = 0, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, NOT_READY = 600, ILLEGAL_ADDRESS = 700, NOT_SUPPORTED = 801 };
#define DEVICE_BYTES ((size_t)1 << 30)
#define SPAN (DEVICES * DEVICE_BYTES)

typedef struct stream stream;

/* The point that a stream reaches when it has done `position` operations. With no stream, it has been reached. */
typedef struct {
  stream *stream;
  uint64_t position;
} event;

/* It waits for `after`, and for `gate` to be opened, and then copies. Each part may be absent. */
typedef struct operation {
  struct operation *next;
  event after;
  int *gate;
  void *target;
  const void *source;
  size_t bytes;
  char staged[];
} operation;

struct stream {
  int device;
  operation *first, *last;
  uint64_t queued, done;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static stream streams[MAX_STREAMS] = {{.device = 0}, {.device = 1}, {.device = 2}, {.device = 3}};
static int stream_count = DEVICES; /* The first are the devices' default streams. */
static char *memory;
static size_t allocated[DEVICES];
static struct {
  char *start;
  size_t bytes;
} pinned[MAX_PINNED];
static __thread int current, last_error;

/* Tests read the first four, and set the last two. */
int standin_contexts, standin_launches, standin_pins;
size_t standin_pinned_bytes;
int standin_faulted, standin_capturing;

static void enter(void) {
  pthread_mutex_lock(&lock);
  standin_contexts |= 1 << current;
}

static int leave(int status) {
  pthread_mutex_unlock(&lock);
  if (status != OK) last_error = status;
  return status;
}

/* ---- Streams and events ---- */

static stream *resolve(stream *handle) { return (uintptr_t)handle <= 2 ? &streams[current] : handle; }
static event end_of(stream *s) { return (event){s, s->queued}; }
static int reached(event e) { return !e.stream || e.stream->done >= e.position; }
static int query(event e) { return standin_faulted ? ILLEGAL_ADDRESS : reached(e) ? OK : NOT_READY; }

static int await(event e) {
  while (query(e) == NOT_READY) pthread_cond_wait(&changed, &lock);
  return query(e);
}

static int await_device(int device) {
  for (int i = 0; i < stream_count; i++)
    if (streams[i].device == device) await(end_of(&streams[i]));
  return query((event){0});
}

/* A stream has a thread only while it has operations. */
static void *run_stream(void *argument) {
  stream *s = argument;
  pthread_mutex_lock(&lock);
  for (operation *op; (op = s->first);) {
    while (!reached(op->after) || (op->gate && !*op->gate)) pthread_cond_wait(&changed, &lock);
    if (op->bytes) {
      pthread_mutex_unlock(&lock);
      usleep(COPY_MICROSECONDS);
      memmove(op->target, op->source, op->bytes);
      pthread_mutex_lock(&lock);
    }
    s->first = op->next;
    s->done++;
    free(op->gate);
    free(op);
    pthread_cond_broadcast(&changed);
  }
  pthread_mutex_unlock(&lock);
  return NULL;
}

static operation *enqueue(stream *s, size_t staged_bytes) {
  operation *op = calloc(1, sizeof *op + staged_bytes);
  if (!op) abort();
  if (s->first) {
    s->last->next = op;
  } else {
    pthread_t thread;
    if (pthread_create(&thread, NULL, run_stream, s)) abort();
    pthread_detach(thread);
    s->first = op;
  }
  s->last = op;
  s->queued++;
  return op;
}

/* Holds a stream until standin_release gets the result. */
int *standin_hold(stream *s) {
  enter();
  int *gate = calloc(1, sizeof *gate);
  enqueue(resolve(s), 0)->gate = gate;
  leave(OK);
  return gate;
}

void standin_release(int *gate) {
  pthread_mutex_lock(&lock);
  *gate = 1;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
}

/* How many copies, holds and waits for events a stream has ever been given. */
uint64_t standin_operations(stream *s) {
  enter();
  uint64_t count = resolve(s)->queued;
  leave(OK);
  return count;
}

int cudaStreamCreateWithPriority(stream **made, unsigned flags, int priority) {
  enter();
  if (stream_count == MAX_STREAMS) return leave(OUT_OF_MEMORY);
  *made = &streams[stream_count++];
  (*made)->device = current;
  return leave(OK);
}

int cudaStreamQuery(stream *s) { enter(); return leave(query(end_of(resolve(s)))); }
int cudaStreamSynchronize(stream *s) { enter(); return leave(await(end_of(resolve(s)))); }
int cudaDeviceSynchronize(void) { enter(); return leave(await_device(current)); }
int cudaStreamWaitEvent(stream *s, event *e, unsigned flags) { enter(); enqueue(resolve(s), 0)->after = *e; return leave(OK); }
int cudaStreamIsCapturing(stream *s, int *status) { enter(); *status = standin_capturing; return leave(OK); }
int cudaStreamGetCaptureInfo(stream *s, int *status) { return cudaStreamIsCapturing(s, status); }
int cudaThreadExchangeStreamCaptureMode(int *mode) { return OK; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { enter(); *least = 0; *greatest = -1; return leave(OK); }

int cudaEventCreateWithFlags(event **made, unsigned flags) { enter(); *made = calloc(1, sizeof **made); return leave(OK); }
int cudaEventDestroy(event *e) { enter(); free(e); return leave(OK); }
int cudaEventRecord(event *e, stream *s) { enter(); *e = end_of(resolve(s)); return leave(OK); }
int cudaEventRecordWithFlags(event *e, stream *s, unsigned flags) { return cudaEventRecord(e, s); }
int cudaEventQuery(event *e) { enter(); return leave(query(*e)); }
int cudaEventSynchronize(event *e) { enter(); return leave(await(*e)); }
int cudaEventElapsedTime(float *milliseconds, event *start, event *end) { *milliseconds = 1; return OK; }

/* ---- Memory ---- */

static int on_device(const void *address) { return memory && (uintptr_t)address - (uintptr_t)memory < SPAN; }

/* Where the host finds the bytes of an address. */
void *standin_bytes(const void *address) { return (char *)address + (on_device(address) ? SPAN : 0); }

static int is_pinned(const void *address) {
  for (int i = 0; i < MAX_PINNED; i++)
    if ((uintptr_t)address - (uintptr_t)pinned[i].start < pinned[i].bytes) return 1;
  return 0;
}

/* Addresses are never reused, since torch's allocator seldom frees any. */
int cudaMalloc(void **address, size_t bytes) {
  enter();
  if (!memory) {
    memory = mmap(NULL, 2 * SPAN, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory + SPAN, SPAN, PROT_READ | PROT_WRITE)) abort();
  }
  if (bytes > DEVICE_BYTES - allocated[current]) return leave(OUT_OF_MEMORY);
  *address = memory + current * DEVICE_BYTES + allocated[current];
  allocated[current] += (bytes + 511) / 512 * 512;
  memset(standin_bytes(*address), GARBAGE, bytes);
  return leave(OK);
}

int cudaFree(void *address) { return cudaDeviceSynchronize(); }

int cudaHostAlloc(void **address, size_t bytes, unsigned flags) {
  enter();
  for (int i = 0; i < MAX_PINNED; i++) {
    if (pinned[i].start) continue;
    if (!(*address = pinned[i].start = memalign(4096, bytes))) break;
    memset(*address, GARBAGE, bytes);
    pinned[i].bytes = bytes;
    standin_pinned_bytes += bytes;
    standin_pins++;
    return leave(OK);
  }
  return leave(OUT_OF_MEMORY);
}

/* Like the real one, it waits for the device. */
int cudaFreeHost(void *address) {
  enter();
  await_device(current);
  for (int i = 0; i < MAX_PINNED; i++) {
    if (pinned[i].start != address) continue;
    standin_pinned_bytes -= pinned[i].bytes;
    memset(&pinned[i], 0, sizeof pinned[i]);
    free(address);
  }
  return leave(OK);
}

/* Only a copy between pinned and device memory is wholly asynchronous. A pageable source is read before the call
 * returns, and a pageable target is written by then. */
int cudaMemcpyAsync(void *target, const void *source, size_t bytes, int kind, stream *handle) {
  enter();
  stream *s = resolve(handle);
  int is_staged = !on_device(source) && !is_pinned(source);
  operation *op = enqueue(s, is_staged ? bytes : 0);
  op->target = standin_bytes(target);
  op->source = is_staged ? memcpy(op->staged, source, bytes) : standin_bytes(source);
  op->bytes = bytes;
  return leave(on_device(target) || is_pinned(target) ? OK : await(end_of(s)));
}

int cudaMemcpyPeerAsync(void *target, int to, const void *source, int from, size_t bytes, stream *s) {
  return cudaMemcpyAsync(target, source, bytes, 0, s);
}

int cudaMemsetAsync(void *target, int value, size_t bytes, stream *s) {
  enter();
  operation *op = enqueue(resolve(s), bytes);
  op->target = standin_bytes(target);
  op->source = memset(op->staged, value, bytes);
  op->bytes = bytes;
  return leave(OK);
}

typedef struct {
  int type, device;
  const void *device_address, *host_address;
} pointer_attributes;

int cudaPointerGetAttributes(pointer_attributes *found, const void *address) {
  enter();
  *found = (pointer_attributes){is_pinned(address), current, address, address};
  if (on_device(address)) *found = (pointer_attributes){2, ((char *)address - memory) / DEVICE_BYTES, address, NULL};
  return leave(OK);
}

int cudaMemGetInfo(size_t *available, size_t *total) {
  enter();
  *available = DEVICE_BYTES - allocated[current];
  *total = DEVICE_BYTES;
  return leave(OK);
}

/* ---- Devices ---- */

int cudaGetDeviceCount(int *count) { *count = DEVICES; return OK; }
int cudaGetDevice(int *device) { *device = current; return OK; }
int cudaDeviceCanAccessPeer(int *can, int device, int peer) { *can = 0; return OK; }
int cudaDriverGetVersion(int *version) { *version = 13000; return OK; }
int cudaPeekAtLastError(void) { return last_error; }
int cudaGetLastError(void) { int status = last_error; last_error = OK; return status; }

int cudaSetDevice(int device) {
  if (device < 0 || device >= DEVICES) return last_error = INVALID_DEVICE;
  current = device;
  enter();
  return leave(OK);
}

/* The start of cudaDeviceProp. */
typedef struct {
  char name[256], identifiers[28];
  size_t memory, shared_memory;
  int registers, warp_size;
  size_t pitch;
  int block_threads, block_limits[3], grid_limits[3];
  size_t constant_memory;
  int major, minor;
} properties;

int cudaGetDeviceProperties(properties *found, int device) {
  *found = (properties){.name = "stand-in", .memory = DEVICE_BYTES, .warp_size = 32, .block_threads = 1024, .major = 9};
  return OK;
}

/* torch asks the driver whether a device has a context, so as not to make one. This library has the driver's name. */
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0;
  *active = standin_contexts >> device & 1;
  return OK;
}

/* ---- Kernels ---- */

static int refuse_launch(void) { enter(); standin_launches++; return leave(NOT_SUPPORTED); }
int __cudaPushCallConfiguration(void) { return refuse_launch(); }
int cudaLaunchKernel(void) { return refuse_launch(); }
int cudaLaunchKernelExC(void) { return refuse_launch(); }
