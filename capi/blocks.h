/* The shared blocks that gw_alloc has handed out, which a forked child must make private. */
#ifndef GRADWIRE_BLOCKS_H
#define GRADWIRE_BLOCKS_H

#include <stdbool.h>
#include <stddef.h>

typedef struct shared_block shared_block;

/* It takes whole pages. The result is NULL if memory has run out. */
shared_block *blocks_track(void *data, size_t bytes);
void blocks_untrack(shared_block *block);

/* Frees the copies that no fork has used since the last trim, and returns whether any block is tracked. */
bool blocks_trim(void);

/* The three handlers of pthread_atfork. */
void blocks_before_fork(void);
void blocks_after_fork_in_parent(void);
void blocks_after_fork_in_child(void);

#endif
