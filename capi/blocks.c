/* A forked child would share gw_alloc's memory with its parent. So the parent copies each block to ordinary memory before
 * it forks, and the child moves that copy into the block's place. This is in C because the child cannot enter Go.
 *
 * The parent keeps the copy for a moment, and a further fork only brings it up to date. Children that are forked together,
 * as a DataLoader's workers are, thus share its pages, as they would those of ordinary memory. */
#define _GNU_SOURCE
#include "blocks.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct shared_block {
  char *data;
  size_t bytes;
  char *copy;  /* or NULL */
  bool forked; /* since the last trim */
  shared_block *previous, *next;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static shared_block blocks = {.previous = &blocks, .next = &blocks}; /* a ring */

shared_block *blocks_track(void *data, size_t bytes) {
  shared_block *block = malloc(sizeof *block);
  if (block == NULL) return NULL;
  pthread_mutex_lock(&mutex);
  *block = (shared_block){.data = data, .bytes = bytes, .previous = blocks.previous, .next = &blocks};
  block->previous->next = block;
  blocks.previous = block;
  pthread_mutex_unlock(&mutex);
  return block;
}

static void drop_copy(shared_block *block) {
  if (block->copy != NULL) munmap(block->copy, block->bytes);
  block->copy = NULL;
}

void blocks_untrack(shared_block *block) {
  pthread_mutex_lock(&mutex);
  block->previous->next = block->next;
  block->next->previous = block->previous;
  pthread_mutex_unlock(&mutex);
  drop_copy(block);
  free(block);
}

bool blocks_trim(void) {
  pthread_mutex_lock(&mutex);
  for (shared_block *block = blocks.next; block != &blocks; block = block->next) {
    if (!block->forked) drop_copy(block);
    block->forked = false;
  }
  bool any = blocks.next != &blocks;
  pthread_mutex_unlock(&mutex);
  return any;
}

static void make_copy(shared_block *block) {
  char *copy = mmap(NULL, block->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) return;
  madvise(copy, block->bytes, MADV_HUGEPAGE);
  block->copy = memcpy(copy, block->data, block->bytes);
}

/* Writing a page would part it from the earlier children's, so only those that differ are written. */
static void update_copy(shared_block *block) {
  size_t page = (size_t)getpagesize();
  for (size_t at = 0; at < block->bytes; at += page) {
    if (memcmp(block->copy + at, block->data + at, page) != 0) memcpy(block->copy + at, block->data + at, page);
  }
}

void blocks_before_fork(void) {
  pthread_mutex_lock(&mutex);
  for (shared_block *block = blocks.next; block != &blocks; block = block->next) {
    block->forked = true;
    if (block->copy == NULL) {
      make_copy(block);
    } else {
      update_copy(block);
    }
  }
}

void blocks_after_fork_in_parent(void) { pthread_mutex_unlock(&mutex); }

void blocks_after_fork_in_child(void) {
  for (shared_block *block = blocks.next; block != &blocks; block = block->next) {
    const int flags = MREMAP_MAYMOVE | MREMAP_FIXED;
    if (block->copy == NULL || mremap(block->copy, block->bytes, block->bytes, flags, block->data) == MAP_FAILED) {
      mprotect(block->data, block->bytes, PROT_NONE); /* a fault here is better than a wrong result in either process */
    }
  }
  blocks.previous = &blocks; /* a grandchild inherits them as any private memory */
  blocks.next = &blocks;
  pthread_mutex_unlock(&mutex);
}
