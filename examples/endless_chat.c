// A chat of any length in 128 KiB. Its int8 cache keeps only the first few tokens and the latest.
//
//   endless_chat FILE TURNS
//
// It resumes the chat in FILE if that exists, takes TURNS more turns, and saves the chat there.
// Each turn prints a checksum of its attention outputs, so runs can be compared bit for bit.
#include <errno.h>
#include <inttypes.h>
#include <pagedkv/pagedkv_c.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kLayers = 2, kQueryHeads = 4, kKvHeads = 2, kHeadDim = 32 };
enum { kRow = (kQueryHeads + 2 * kKvHeads) * kHeadDim, kOutRow = kQueryHeads * kHeadDim };
enum { kBudget = 128 << 10, kWindow = 256, kSinks = 4 };
enum { kMessage = 40, kReply = 10, kVocabulary = 1000 };

static void check(pagedkv_status status) {
  if (status == PAGEDKV_OK) return;
  fprintf(stderr, "endless_chat: %s\n", pagedkv_last_error());
  exit(EXIT_FAILURE);
}

static uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
  return hash ^ (hash >> 32);
}

static DLTensor tensor(float* data, int64_t* shape, int64_t* strides) {
  const DLTensor result = {.data = data,
                           .device = {kDLCPU, 0},
                           .ndim = 3,
                           .dtype = {kDLFloat, 32, 1},
                           .shape = shape,
                           .strides = strides};
  return result;
}

// Stands in for the model's projections: numbers in [-2, 2) that depend on the token and the layer.
static void project(int64_t token, int64_t layer, float* row) {
  uint64_t hash = mix((uint64_t)token + 1, (uint64_t)layer << 32);
  for (int i = 0; i < kRow; ++i) {
    hash = mix(hash, 1);
    row[i] = (float)(hash % 4096) / 1024 - 2;
  }
}

// One forward pass over `count` tokens. Returns `hash`, mixed with every output.
static uint64_t forward(pagedkv_cache* cache, pagedkv_sequence* chat, const int64_t* tokens,
                        int64_t count, uint64_t hash) {
  static float qkv[kMessage * kRow];
  static float outputs[kMessage * kOutRow];

  // Tensors may be strided, so q, k and v are slices of one array.
  int64_t query_shape[] = {count, kQueryHeads, kHeadDim};
  int64_t kv_shape[] = {count, kKvHeads, kHeadDim};
  int64_t strides[] = {kRow, kHeadDim, 1};
  const DLTensor q = tensor(qkv, query_shape, strides);
  const DLTensor k = tensor(qkv + kQueryHeads * kHeadDim, kv_shape, strides);
  const DLTensor v = tensor(qkv + (kQueryHeads + kKvHeads) * kHeadDim, kv_shape, strides);
  const DLTensor out = tensor(outputs, query_shape, NULL);

  const pagedkv_append append = {.struct_size = sizeof append, .sequence = chat, .count = count};
  pagedkv_step* step;
  check(pagedkv_cache_step(cache, &append, 1, NULL, &step));
  for (int64_t layer = 0; layer < kLayers; ++layer) {
    for (int64_t i = 0; i < count; ++i) project(tokens[i], layer, qkv + i * kRow);
    check(pagedkv_step_attend(step, layer, &q, &k, &v, &out, NULL));
    for (int64_t i = 0; i < count * kOutRow; ++i) {
      uint32_t bits;
      memcpy(&bits, &outputs[i], sizeof bits);
      hash = mix(hash, bits);
    }
  }
  check(pagedkv_step_commit(step, NULL, 0));
  pagedkv_step_destroy(step);
  return hash;
}

// Prefills a message in one pass, and then decodes a reply token by token.
static void take_turn(pagedkv_cache* cache, pagedkv_sequence* chat) {
  int64_t length;
  check(pagedkv_sequence_length(chat, &length));
  int64_t message[kMessage];
  for (int i = 0; i < kMessage; ++i)
    message[i] = (int64_t)(mix((uint64_t)(length + i), 0) % kVocabulary);
  uint64_t hash = forward(cache, chat, message, kMessage, 0);
  for (int i = 0; i < kReply; ++i) {
    const int64_t token = (int64_t)(hash % kVocabulary);
    hash = forward(cache, chat, &token, 1, hash);
  }

  pagedkv_stats stats = {.struct_size = sizeof stats};
  check(pagedkv_cache_stats(cache, &stats));
  check(pagedkv_sequence_length(chat, &length));
  printf("%" PRId64 " tokens in %" PRId64 " of %d bytes, checksum %016" PRIx64 "\n", length,
         stats.used_bytes, kBudget, hash);
}

static pagedkv_cache* make_cache(void) {
  // With `by_rank`, RoPE numbers the visible tokens without gaps. So the model never sees a
  // distance greater than the window, however long the chat.
  const pagedkv_rope rope = {.struct_size = sizeof rope, .by_rank = 1};
  const pagedkv_layer layer = {.struct_size = sizeof layer,
                               .query_heads = kQueryHeads,
                               .kv_heads = kKvHeads,
                               .head_dim = kHeadDim,
                               .format = PAGEDKV_FORMAT_INT8,
                               .rope = &rope};
  const pagedkv_layer layers[kLayers] = {layer, layer};
  const pagedkv_cache_options options = {.struct_size = sizeof options,
                                         .layers = layers,
                                         .layer_count = kLayers,
                                         .memory = kBudget,
                                         .model_id = "endless-chat"};
  pagedkv_cache* cache;
  check(pagedkv_cache_create(&options, &cache));
  return cache;
}

static pagedkv_sequence* open_chat(pagedkv_cache* cache, const char* path) {
  pagedkv_sequence* chat;
  // A loaded sequence remembers its sliding window, so only a new one needs `slide`.
  const pagedkv_status status = pagedkv_cache_load(cache, path, &chat);
  if (status == PAGEDKV_IO_ERROR && pagedkv_last_errno() == ENOENT) {
    check(pagedkv_cache_sequence(cache, NULL, 0, NULL, &chat));
    check(pagedkv_sequence_slide(chat, kWindow, kSinks));
  } else {
    check(status);  // A file that cannot be used is reported, and not overwritten.
  }
  return chat;
}

int main(int argc, char** argv) {
  char* end = NULL;
  const long turns = argc == 3 ? strtol(argv[2], &end, 10) : 0;
  if (turns < 1 || *end != '\0') {
    fprintf(stderr, "usage: endless_chat FILE TURNS\n");
    return 2;
  }
  pagedkv_cache* cache = make_cache();
  pagedkv_sequence* chat = open_chat(cache, argv[1]);
  for (long turn = 0; turn < turns; ++turn) take_turn(cache, chat);
  check(pagedkv_sequence_save(chat, argv[1]));
  pagedkv_sequence_destroy(chat);
  pagedkv_cache_destroy(cache);
  return 0;
}
