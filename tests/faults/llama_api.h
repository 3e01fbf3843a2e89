// What in_llama_server.c uses of llama.h and ggml.h. The pinned build of llama.cpp keeps no headers.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "llama_params.h"  // with_flags.py writes llama_model_params and llama_context_params from the bindings

typedef struct tensor {
    int type;
    void *buffer;
    int64_t ne[4];
    size_t nb[4];
    int op;
    int32_t op_params[16];
    int32_t flags;
    struct tensor *src[10];
    struct tensor *view_src;
    size_t view_offs;
    void *data;
    char name[64];
} tensor;

typedef uint16_t ggml_fp16_t;
typedef int32_t llama_pos, llama_seq_id, llama_token;
typedef void *llama_memory_t;
struct llama_batch_ext;

enum { LLAMA_LOAD_MODE_NONE = 0, LLAMA_LAZY_MODE_ON = 2, LLAMA_SPLIT_MODE_ROW = 2 };

const char *ggml_op_name(int op);
const char *ggml_type_name(int type);
const char *ggml_backend_buffer_name(void *buffer);
bool ggml_is_quantized(int type);
int64_t ggml_nelements(const tensor *);
int64_t ggml_nrows(const tensor *);
ggml_fp16_t ggml_fp32_to_fp16(float);

int32_t llama_model_n_layer(const void *model);
llama_pos llama_memory_seq_pos_max(llama_memory_t, llama_seq_id);
bool llama_memory_seq_rm(llama_memory_t, llama_seq_id, llama_pos first, llama_pos end);
