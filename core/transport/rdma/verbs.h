/* A thin shell over libibverbs, which is opened at run time. A function that can fail returns 0 or an errno. */
#include <infiniband/verbs.h>
#include <stdint.h>

/* One end of a reliable connection. Its own protection domain keeps every other peer out of its memory. */
struct pair {
  struct ibv_pd *domain;
  struct ibv_comp_channel *channel;
  struct ibv_cq *completions;
  struct ibv_qp *queues;
  struct ibv_mr *outgoing, *incoming;
  struct ibv_port_attr port;
  uint64_t peer_ring;
  uint32_t peer_key;
};

struct route {
  uint8_t port, gid_index, global, mtu, timeout;
  uint8_t peer_gid[16];
  uint16_t peer_lid;
  uint32_t peer_number, sequence, peer_sequence;
};

struct completion {
  uint32_t status, arrived, immediate;
};

enum { POLL_BATCH = 32 };

/* Returns NULL, or the loader's complaint. It must succeed before anything else is called. */
const char *verbs_load(void);
int verbs_fork_init(void);
struct ibv_device **verbs_list(int *count);
void verbs_free_list(struct ibv_device **list);
struct ibv_context *verbs_open(struct ibv_device *device);
const char *verbs_status_text(uint32_t status);

/* pair_close frees whatever the others made, even if they failed. */
int pair_open(struct pair *pair, struct ibv_context *context, uint8_t port, int depth);
int pair_register(struct pair *pair, void *outgoing, void *incoming, size_t ring_bytes);
int pair_connect(struct pair *pair, const struct route *route);
void pair_close(struct pair *pair);

/* Copies part of the outgoing ring to the same place in the peer's incoming ring, then gives it the immediate. */
int pair_write(struct pair *pair, uint32_t offset, uint32_t bytes, uint32_t immediate);
/* Returns how many completions it stored, up to POLL_BATCH, or a negated errno. It replaces each receive that was used. */
int pair_poll(struct pair *pair, struct completion *out);
/* Asks the channel to signal the next arrival or failure, and the next finished write too if writes_too. */
int pair_arm(struct pair *pair, int writes_too);
void pair_take_signals(struct pair *pair);
