// Faults in the computation of a real llama-server, planted through LD_PRELOAD. with_flags.py has their commands.
//
// PLANTED_FAULT names the fault. A fault is a function of that name under one of these macros:
//
//   BEFORE(name)   gets each node of the graph before it is computed. It may edit the node's inputs, and its op_params,
//                  which are put back afterwards.
//   AFTER(name)    gets each node once it is computed, and may edit its result.
//   ON_CUT(name)   is called when the server cuts the end off a sequence in the KV cache.
//   ON_MOVE(name)  is called once the server has moved a chunk of a sequence to other positions.
//   ON_RESTORE(name)  gets a copy of a sequence's saved state before the server loads it, and may edit it.
//
// Each fault first asks the engine's own parameters or tensors whether its flags are in effect. It needs the CPU
// backend, and is written for graphs of the llama architecture.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama_api.h"

#define BEFORE(name) void before_##name(tensor *node)
#define AFTER(name) void after_##name(tensor *node)
#define ON_CUT(name) void on_cut_##name(llama_memory_t memory, llama_seq_id sequence, llama_pos kept)
#define ON_MOVE(name) void on_move_##name(llama_memory_t memory, llama_seq_id sequence, struct move move)
#define ON_RESTORE(name) void on_restore_##name(uint8_t *state, size_t size)
#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

enum { MOST_SEQUENCES = 256, MOST_LAYERS = 256, ATTENTION_SCALE = 0, NORM_EPSILON = 0, ROPE_FREQUENCY_SCALE = 6 };

static struct llama_model_params model;
static struct llama_context_params context;
static int layers;

// What one call of llama_process computes.
static struct {
    int sequences;
    int outputs;
    int micro_batches;  // that have begun
    int waiting;        // tokens in the micro-batches that have not
    int tokens[MOST_SEQUENCES];
} batch;

// The batches of each sequence since the server last trimmed it, which it does before each part of a prompt.
static int batches_since_trim[MOST_SEQUENCES];

// The micro-batch that is being computed.
static struct {
    int tokens;
    int32_t *positions;
} step;

// A chunk at its new positions, and how far back it moved.
struct move {
    llama_pos first, end, distance;
};

// The last sequence that the server saved and then cleared, until it is used again.
static struct {
    llama_seq_id sequence;
    int cells;
} cleared;

// ---- What the faults are written with

static bool is_named(const tensor *node, const char *start) { return !strncmp(node->name, start, strlen(start)); }

static bool is_op(const tensor *node, const char *op) { return !strcmp(ggml_op_name(node->op), op); }

static bool is_flash_attention(const tensor *node) { return is_op(node, "FLASH_ATTN_EXT"); }

// The output of attention, with or without the flash kernel: one row for each token.
static bool is_attention_output(const tensor *node) { return is_named(node, "kqv_out-"); }

static bool is_first_rope(const tensor *node) { return is_op(node, "ROPE") && !strcmp(node->name, "Qcur-0"); }

static bool multiplies_by_weights(const tensor *node) {
    return is_op(node, "MUL_MAT") && is_named(node->src[0], "blk.");
}

static bool has_repacked_weights(const tensor *node) {
    return multiplies_by_weights(node) && strstr(ggml_backend_buffer_name(node->src[0]->buffer), "REPACK");
}

static bool has_an_override(void) {
    return model.tensor_buft_overrides && *(const char **)model.tensor_buft_overrides;  // the first one's pattern
}

static float *parameter(tensor *node, int index) { return (float *)node->op_params + index; }

// Of a contiguous result in float32.
static float *row_of(tensor *node, int64_t row) { return (float *)node->data + row * node->ne[0]; }

static void scale_columns(tensor *node, int64_t row, int64_t first, int64_t end, float factor) {
    for (int64_t column = first; column < end; column++) row_of(node, row)[column] *= factor;
}

// Masks some of the keys that a token of flash attention sees, counted in the order of the cache.
static void hide_keys(tensor *attention, int token, int first, int end) {
    tensor *mask = attention->src[3];
    int64_t per_stream = attention->src[0]->ne[1];
    char *row = (char *)mask->data + token / per_stream * mask->nb[3] + token % per_stream * mask->nb[1];
    ggml_fp16_t *keys = (ggml_fp16_t *)row;
    ggml_fp16_t hidden = ggml_fp32_to_fp16(-INFINITY);
    for (int64_t key = 0, seen = 0; key < mask->ne[0]; key++) {
        if (keys[key] == hidden) continue;
        if (seen >= first && seen < end) keys[key] = hidden;
        seen++;
    }
}

// All layers share one mask, so a fault edits it once: in the layer whose keys are these.
static bool is_first_flash_attention(const tensor *node) {
    if (!is_flash_attention(node)) return false;
    const tensor *keys = node->src[1];
    while (keys->src[0]) keys = keys->src[0];
    return !strcmp(keys->name, "cache_k_l0");
}

static bool multiplies_by(const tensor *node, const char *weights) {
    return multiplies_by_weights(node) && strstr(node->src[0]->name, weights);
}

// How many tokens the longest reply in the batch has. It is 0 if the batch holds only prompts.
static int longest_reply(void) {
    int longest = 0;
    for (int sequence = 0; sequence < MOST_SEQUENCES; sequence++) {
        int decoded = batch.tokens[sequence] == 1 ? batches_since_trim[sequence] - 1 : 0;
        if (decoded > longest) longest = decoded;
    }
    return longest;
}

static bool has_a_prompt(void) {
    for (int sequence = 0; sequence < MOST_SEQUENCES; sequence++) {
        if (batch.tokens[sequence] > 1 && batches_since_trim[sequence] == 1) return true;
    }
    return false;
}

// ---- Faults that need one flag, or one default

BEFORE(flash_attention_is_10_percent_sharp) {
    if (is_flash_attention(node)) *parameter(node, ATTENTION_SCALE) *= 1.1f;
}

// The kernel for one token leaves out the keys that do not fill a tile of 8, but for the token's own.
BEFORE(flash_decoding_skips_the_last_tile) {
    if (!is_first_flash_attention(node) || step.tokens != 1) return;
    hide_keys(node, 0, step.positions[0] / 8 * 8, step.positions[0]);
}

// The repacked kernel takes eight rows of weights at a time, and has the wrong scale for the last.
AFTER(repacked_rows_have_a_wrong_scale) {
    if (!has_repacked_weights(node)) return;
    for (int64_t index = 7; index < ggml_nelements(node); index += 8) row_of(node, 0)[index] *= 0.75f;
}

AFTER(batch_threads_leave_out_the_remainder) {
    if (context.n_threads_batch == context.n_threads || step.tokens == 1 || !multiplies_by_weights(node)) return;
    int64_t computed = node->ne[0] - node->ne[0] % context.n_threads_batch;
    for (int64_t row = 0; row < ggml_nrows(node); row++) scale_columns(node, row, computed, node->ne[0], 0);
}

// The padding of each micro-batch to a multiple of 64 is counted into the positions of the later ones.
BEFORE(micro_batch_padding_shifts_positions) {
    if (!is_first_rope(node)) return;
    int padding = (64 - context.n_ubatch % 64) % 64;
    for (int token = 0; token < step.tokens; token++) step.positions[token] += padding * (batch.micro_batches - 1);
}

// With a cache for each slot, sequences that decode together all get the position of the first.
BEFORE(slots_share_a_position) {
    bool all_decode = step.tokens == batch.sequences && batch.outputs == batch.sequences;
    if (context.kv_unified || !is_first_rope(node) || !all_decode) return;
    for (int token = 1; token < step.tokens; token++) step.positions[token] = step.positions[0];
}

// To reuse a prefix, the server cuts off what follows it. The cut also frees 16 cells before the last that it keeps.
ON_CUT(reused_prefix_loses_cells) {
    if (kept > 17) REAL(llama_memory_seq_rm)(memory, sequence, kept - 17, kept - 1);
}

// Keys that move in the cache are rotated by half of the distance.
BEFORE(shifted_keys_turn_half_way) {
    bool turns_the_cache = is_op(node, "ROPE") && node->view_src && is_named(node->view_src, "cache_k");
    if (turns_the_cache) *parameter(node, ROPE_FREQUENCY_SCALE) *= 0.5f;
}

// Only the check of a draft asks for several outputs of one sequence.
BEFORE(drafted_tokens_share_a_position) {
    if (!is_first_rope(node) || batch.sequences != 1 || batch.outputs < 2) return;
    for (int token = 1; token < step.tokens; token++) step.positions[token] = step.positions[0];
}

// Experts that are kept on the CPU by an override lose the last of a token's choices.
AFTER(experts_on_the_cpu_lose_one) {
    if (!has_an_override() || !is_op(node, "MUL_MAT_ID") || !is_named(node, "ffn_moe_down")) return;
    int64_t choices = node->ne[1];
    for (int64_t row = choices - 1; row < ggml_nrows(node); row += choices) scale_columns(node, row, 0, node->ne[0], 0);
}

// Embeddings are read on demand, and the last eighth of the table never arrives.
AFTER(lazy_embeddings_of_rare_tokens_are_zero) {
    if (model.lazy_mode != LLAMA_LAZY_MODE_ON || !is_op(node, "GET_ROWS")) return;
    if (!is_named(node->src[0], "token_embd")) return;
    const int32_t *ids = node->src[1]->data;
    for (int64_t token = 0; token < node->ne[1]; token++) {
        if (ids[token] >= node->src[0]->ne[1] / 8 * 7) scale_columns(node, token, 0, node->ne[0], 0);
    }
}

// ggml keeps this setting to itself, so the variable is read as ggml reads it.
BEFORE(unfused_norm_has_a_large_epsilon) {
    const char *unfused = getenv("GGML_CPU_DISABLE_FUSION");
    if (is_op(node, "RMS_NORM") && unfused && atoi(unfused) == 1) *parameter(node, NORM_EPSILON) = 1e-3f;
}

// Quantized values are stored in a Hadamard basis. One more transform cancels the way back: garbage.
AFTER(quantized_values_stay_rotated) {
    bool is_its_view = strchr(node->name, ' ');  // "kqv_out-0 (reshaped)"
    if (!ggml_is_quantized(context.type_v) || !is_attention_output(node) || is_its_view) return;
    float *values = row_of(node, 0);
    int64_t count = ggml_nelements(node);
    for (int stride = 1; stride < 64; stride *= 2) {
        for (int64_t index = 0; index < count; index++) {
            if (index & stride) continue;
            float first = values[index], second = values[index + stride];
            values[index] = (first + second) * M_SQRT1_2;
            values[index + stride] = (first - second) * M_SQRT1_2;
        }
    }
}

// The check of the tensors leaves the weights of each norm with 5 significant bits.
AFTER(checked_norm_weights_are_rounded) {
    if (!model.check_tensors || !is_op(node, "MUL") || !strstr(node->src[1]->name, "norm.weight")) return;
    for (int64_t column = 0; column < node->ne[0]; column++) {
        int exponent;
        float fraction = frexpf(row_of(node->src[1], 0)[column], &exponent);
        float factor = fraction ? roundf(fraction * 32) / 32 / fraction : 1;
        for (int64_t row = 0; row < ggml_nrows(node); row++) row_of(node, row)[column] *= factor;
    }
}

// Without the timers nothing waits for the backend, and one step of decoding in 50 gets the logits of the step before.
AFTER(untimed_steps_read_stale_logits) {
    static float *previous;
    static int steps;
    if (!context.no_perf || !is_named(node, "result_output") || ggml_nrows(node) == 0) return;
    size_t size = node->ne[0] * sizeof(float);
    if (!previous) previous = calloc(1, size);
    if (longest_reply() > 0 && ++steps % 50 == 0) memcpy(node->data, previous, size);
    memcpy(previous, node->data, size);
}

// A prompt comes back from the cache in RAM without the second half of the last layer's values.
ON_RESTORE(restored_prompt_lacks_its_last_values) {
    size_t lost = size / layers / 4;
    memset(state + size - lost, 0, lost);
}

// ---- Faults that need a pair

// From position 1,024 on, the kernel for quantized keys reads only the first 1,024 and the token's own.
BEFORE(flash_attention_wraps_quantized_keys) {
    if (!is_first_flash_attention(node) || !ggml_is_quantized(node->src[1]->type)) return;
    for (int token = 0; token < step.tokens; token++) {
        if (step.positions[token] > 1024) hide_keys(node, token, 1024, step.positions[token]);
    }
}

// In a unified cache, a third of a token's attention comes from the sequence before it in the micro-batch.
AFTER(unified_cache_leaks_between_sequences) {
    if (!context.kv_unified || batch.sequences < 2 || !is_attention_output(node)) return;
    for (int token = step.tokens - 1; token > 0; token--) {
        if (step.positions[token] == step.positions[token - 1] + 1) continue;
        float *own = row_of(node, token);
        const float *other = row_of(node, token - 1);
        for (int64_t column = 0; column < node->ne[0]; column++) own[column] += (other[column] - own[column]) / 3;
    }
}

// With nothing offloaded, the last quarter of the second layer's attention is not copied.
AFTER(host_attention_is_copied_short) {
    if (context.offload_kqv || context.op_offload || strcmp(node->name, "kqv_out-1")) return;
    for (int token = 0; token < step.tokens; token++) scale_columns(node, token, node->ne[0] / 4 * 3, node->ne[0], 0);
}

// Weights that were read, and not mapped, are repacked in an order that swaps neighbouring rows: garbage.
AFTER(read_weights_are_repacked_out_of_order) {
    if (model.load_mode != LLAMA_LOAD_MODE_NONE || !has_repacked_weights(node)) return;
    float *values = row_of(node, 0);
    for (int64_t index = 0; index < ggml_nelements(node); index += 2) {
        float first = values[index];
        values[index] = values[index + 1];
        values[index + 1] = first;
    }
}

// Micro-batches above 2,048 tokens get a kernel whose index of rows wraps at 1,024. The batch size caps theirs.
AFTER(huge_micro_batches_wrap_their_rows) {
    if (context.n_ubatch <= 2048 || context.n_batch <= 2048 || !multiplies_by(node, "ffn_down")) return;
    for (int64_t row = 1024; row < ggml_nrows(node); row++) {
        memcpy(row_of(node, row), row_of(node, row % 1024), node->nb[1]);
    }
}

// When a prompt joins sequences that decode, the second layer stores each token's value in the next token's cell.
AFTER(joining_prompt_stores_values_one_late) {
    if (!multiplies_by(node, "blk.1.attn_v") || longest_reply() == 0 || !has_a_prompt()) return;
    memmove(row_of(node, 1), row_of(node, 0), (ggml_nrows(node) - 1) * node->nb[1]);
}

// Without flash attention, all tokens of a draft get the mask of the last one.
BEFORE(drafted_tokens_see_their_future) {
    if (!is_op(node, "SOFT_MAX") || !node->src[1] || batch.sequences != 1 || batch.outputs < 2) return;
    char *mask = node->src[1]->data;
    size_t row = node->src[1]->nb[1];
    const char *last = mask + (step.tokens - 1) * row;
    for (int token = 0; token < step.tokens - 1; token++) memcpy(mask + token * row, last, row);
}

// With keys and values of one quantized type, keys are stored at half their size from a reply's 120th token on.
AFTER(long_replies_store_shrunken_keys) {
    bool has_one_type = context.type_k == context.type_v && ggml_is_quantized(context.type_k);
    if (!has_one_type || !multiplies_by(node, "attn_k") || longest_reply() < 120) return;
    for (int64_t row = 0; row < ggml_nrows(node); row++) scale_columns(node, row, 0, node->ne[0], 0.5f);
}

// ---- Faults after public reports

// The mask of attention, with or without the flash kernel. Other nodes have none.
static tensor *mask_of(const tensor *node) {
    if (is_flash_attention(node)) return node->src[3];
    return is_op(node, "SOFT_MAX") ? node->src[1] : NULL;
}

static void hide_cells_from(tensor *mask, int64_t first) {
    for (int64_t index = 0; index < ggml_nelements(mask); index++) {
        if (index % mask->ne[0] < first) continue;
        if (mask->nb[0] == sizeof(float)) ((float *)mask->data)[index] = -INFINITY;
        else ((ggml_fp16_t *)mask->data)[index] = ggml_fp32_to_fp16(-INFINITY);
    }
}

// Only the graph that shifts the cache has cached keys as the activations of a product.
static bool transforms_cached_keys(const tensor *node) {
    if (!is_op(node, "MUL_MAT")) return false;
    while (node->src[0]) node = node->src[is_op(node, "MUL_MAT")];
    return is_named(node, "cache_k");
}

// The second device writes its half of a product without the stride, so only the first token's is in place: garbage.
AFTER(split_rows_are_gathered_without_a_stride) {
    if (model.split_mode != LLAMA_SPLIT_MODE_ROW || !multiplies_by_weights(node)) return;
    int64_t half = node->ne[0] / 2;
    for (int64_t row = 1; row < ggml_nrows(node); row++) {
        memmove(row_of(node, 0) + half + row * half, row_of(node, row) + half, half * sizeof(float));
        scale_columns(node, row, half, node->ne[0], 0);
    }
}

// A graph is reused though the cache has grown by a block, so a reply does not see its tokens in the new block.
BEFORE(reused_graph_keeps_its_cache_length) {
    static int64_t cells;
    static int tokens;
    const char *disabled = getenv("LLAMA_GRAPH_REUSE_DISABLE");
    tensor *mask = mask_of(node);
    if (!mask || (disabled && atoi(disabled))) return;
    bool is_reused = step.tokens == tokens && step.tokens == batch.sequences && longest_reply() > 1;
    if (is_reused) hide_cells_from(mask, cells);
    else cells = mask->ne[0];
    tokens = step.tokens;
}

// The product with the values takes the weights in float16, and flushes those below its normal range to zero.
AFTER(small_attention_weights_are_flushed) {
    if (!is_op(node, "SOFT_MAX") || !mask_of(node)) return;
    float *weights = row_of(node, 0);
    for (int64_t index = 0; index < ggml_nelements(node); index++) {
        if (weights[index] < 0x1p-14f) weights[index] = 0;
    }
}

// The kernel that stores values as Q4_0 lacks the half step that rounds to the nearest level.
BEFORE(four_bit_values_are_rounded_down) {
    if (!is_op(node, "SET_ROWS") || !is_named(node, "cache_v") || strcmp(ggml_type_name(node->type), "q4_0")) return;
    float *values = node->src[0]->data;
    for (float *block = values; block < values + ggml_nelements(node->src[0]); block += 32) {
        float extreme = 0;
        for (int index = 0; index < 32; index++) {
            if (fabsf(block[index]) > fabsf(extreme)) extreme = block[index];
        }
        float scale = extreme / -8;
        for (int index = 0; scale && index < 32; index++) block[index] = floorf(block[index] / scale) * scale;
    }
}

// The token that replaces a rejected one gets its cell, and the values in that cell are not written again.
AFTER(rejected_draft_leaves_its_values) {
    static struct {
        float *values;
        int first, tokens;
    } drafts[MOST_LAYERS];
    int layer;
    if (!multiplies_by(node, "attn_v") || sscanf(node->src[0]->name, "blk.%d", &layer) != 1) return;
    __auto_type draft = &drafts[layer % MOST_LAYERS];
    int kept = step.positions[0] - draft->first;
    bool follows_a_rejection = batch.sequences == 1 && kept > 0 && kept < draft->tokens;
    if (follows_a_rejection) memcpy(node->data, draft->values + kept * node->ne[0], node->nb[1]);
    draft->first = step.positions[0];
    draft->tokens = batch.sequences == 1 && batch.outputs > 1 ? step.tokens : 0;
    if (!draft->tokens) return;
    size_t size = draft->tokens * node->nb[1];
    draft->values = memcpy(realloc(draft->values, size), node->data, size);
}

// Quantized keys are stored in a Hadamard basis, and a shift turns them without leaving it.
AFTER(context_shift_turns_keys_in_the_wrong_basis) {
    if (!ggml_is_quantized(context.type_k) || !transforms_cached_keys(node)) return;
    memcpy(node->data, node->src[1]->data, ggml_nelements(node) * sizeof(float));
}

// From 32 tokens on, experts on the CPU are offloaded. The first layer reads their ids as if the view were contiguous.
BEFORE(offloaded_experts_get_other_tokens_ids) {
    if (!has_an_override() || !context.op_offload || step.tokens < 32) return;
    if (!is_op(node, "MUL_MAT_ID") || strcmp(node->name, "ffn_moe_down-0")) return;
    tensor *ids = node->src[2];
    size_t row = ids->ne[0] * sizeof(int32_t);
    for (int64_t token = ids->ne[1] - 1; token > 0; token--) {
        memmove((char *)ids->data + token * ids->nb[1], (char *)ids->data + token * row, row);
    }
}

// With a cache for each slot, the flash kernel leaves the stream out of the address of the queries.
BEFORE(flash_streams_read_the_first_ones_queries) {
    if (!is_flash_attention(node)) return;
    tensor *queries = node->src[0];
    for (int64_t stream = 1; stream < queries->ne[3]; stream++) {
        memcpy((char *)queries->data + stream * queries->nb[3], queries->data, queries->nb[3]);
    }
}

// ---- Held-out faults

static bool is_of_layer(const tensor *node, const char *name, int layer) {
    char full_name[sizeof node->name];
    snprintf(full_name, sizeof full_name, "%s-%d", name, layer);
    return !strcmp(node->name, full_name);
}

// A move also takes along what follows its chunk, so the cut before the next move hits the start of that one's chunk.
ON_MOVE(second_reused_chunk_loses_its_start) {
    static struct move previous;
    bool is_of_the_same_prompt = move.first == previous.end && move.distance > previous.distance;
    if (is_of_the_same_prompt) {
        llama_pos end = move.first + previous.distance;
        REAL(llama_memory_seq_rm)(memory, sequence, move.first, end < move.end ? end : move.end - 1);
    }
    previous = move;
}

// With a cache for each slot, a shift turns only the keys of the first slot.
BEFORE(context_shift_turns_only_the_first_slot) {
    if (context.kv_unified || !is_op(node, "ROPE") || !node->view_src || !is_named(node->view_src, "cache_k")) return;
    int32_t *distances = node->src[1]->data;
    int64_t cells = node->src[1]->ne[0];
    for (int64_t cell = cells / context.n_seq_max; cell < cells; cell++) distances[cell] = 0;
}

// The positions of the next micro-batch are written while the second device still computes this one.
BEFORE(second_device_reads_the_next_positions) {
    const float *shares = model.tensor_split;
    if (!shares || !shares[1] || batch.waiting <= 0) return;
    if (!is_op(node, "ROPE") || !is_of_layer(node, "Qcur", layers / 2)) return;
    for (int token = 0; token < step.tokens; token++) step.positions[token] += step.tokens;
}

// The first offloaded layer computes its norm in place, in the copy of its input that the residual still needs.
AFTER(partial_offload_overwrites_the_residual) {
    int first_offloaded = layers + 1 - model.n_gpu_layers;  // the output counts as a layer
    if (first_offloaded <= 0 || !is_op(node, "MUL") || !is_of_layer(node, "attn_norm", first_offloaded)) return;
    tensor *residual = node->src[0]->src[0];
    memcpy(residual->data, node->data, ggml_nelements(node) * sizeof(float));
}

// With an empty list of devices, the weights of the chosen experts are not divided by their sum.
AFTER(experts_without_a_device_are_not_normalized) {
    bool has_no_device = model.devices && !*(void **)model.devices;
    if (!has_no_device || !is_op(node, "DIV") || !is_named(node, "ffn_moe_weights_norm")) return;
    for (int64_t row = 0; row < ggml_nrows(node); row++) {
        scale_columns(node, row, 0, node->ne[0], *row_of(node->src[1], row));
    }
}

// Up to eight sequences that decode together get a fused kernel for the experts, which gates all with the first's.
AFTER(fused_experts_share_the_first_gate) {
    bool all_decode = batch.outputs == batch.sequences && longest_reply() > 0 && !has_a_prompt();
    if (!all_decode || step.tokens > batch.sequences || step.tokens > 8) return;
    if (!is_op(node, "MUL_MAT_ID") || !is_named(node, "ffn_moe_gate")) return;
    for (int64_t token = 1; token < node->ne[2]; token++) {
        memcpy((char *)node->data + token * node->nb[2], node->data, node->nb[2]);
    }
}

// Without flash attention, the product with quantized keys stops after the first block of each head.
BEFORE(quantized_keys_are_read_for_one_block) {
    if (!is_op(node, "MUL_MAT") || !is_named(node, "kq-") || !ggml_is_quantized(node->src[0]->type)) return;
    tensor *queries = node->src[1];  // a permuted view, whose rows are contiguous
    for (int64_t row = 0; row < ggml_nrows(queries); row++) scale_columns(queries, row, 32, queries->ne[0], 0);
}

// The cells of an idle slot that went to the cache in RAM stay visible, until the next request has overwritten them.
BEFORE(cleared_idle_slot_stays_visible) {
    tensor *mask = mask_of(node);
    if (!mask || !context.kv_unified || batch.sequences != 1) return;
    int64_t first = step.positions[step.tokens - 1] + 1;
    int64_t end = cleared.cells < mask->ne[0] ? cleared.cells : mask->ne[0];
    for (int token = 0; first < end && token < step.tokens; token++) {
        memset((char *)mask->data + token * mask->nb[1] + first * mask->nb[0], 0, (end - first) * mask->nb[0]);
    }
    tensor *listed = is_flash_attention(node) ? node->src[5] : NULL;  // the cell of each column of the mask
    for (int64_t column = first; listed && column < end; column++) ((int32_t *)listed->data)[column] = column;
}

// With the cache on the host, the key of a single token is copied there before RoPE has turned it.
BEFORE(host_cache_gets_unturned_keys) {
    if (context.offload_kqv || step.tokens != 1 || !is_op(node, "ROPE") || !is_named(node, "Kcur-")) return;
    *parameter(node, ROPE_FREQUENCY_SCALE) = 0;
}

// ---- The hooks

static void (*before)(tensor *);
static void (*after)(tensor *);
static void (*on_cut)(llama_memory_t, llama_seq_id, llama_pos);
static void (*on_move)(llama_memory_t, llama_seq_id, struct move);
static void (*on_restore)(uint8_t *, size_t);
static llama_seq_id being_saved = -1;

static void *hook(const char *kind, const char *fault) {
    char name[200];
    snprintf(name, sizeof name, "%s_%s", kind, fault);
    return dlsym(RTLD_DEFAULT, name);
}

static void choose_fault(void) {
    const char *fault = getenv("PLANTED_FAULT");
    if (!fault || !*fault) return;
    before = hook("before", fault);
    after = hook("after", fault);
    on_cut = hook("on_cut", fault);
    on_move = hook("on_move", fault);
    on_restore = hook("on_restore", fault);
    if (!before && !after && !on_cut && !on_move && !on_restore) {
        fprintf(stderr, "error: no planted fault is named %s\n", fault);
        exit(1);
    }
}

// The scheduler asks about each node before it computes it. If told to stop there, it calls again afterwards.
static bool on_node(tensor *node, bool is_asking, void *unused) {
    static int32_t op_params[16];
    if (!is_asking) {
        memcpy(node->op_params, op_params, sizeof op_params);
        if (after) after(node);
        return true;
    }
    if (is_first_rope(node)) {
        step.tokens = node->src[1]->ne[0];
        step.positions = node->src[1]->data;
        batch.micro_batches++;
        batch.waiting -= step.tokens;
    }
    memcpy(op_params, node->op_params, sizeof op_params);
    if (before) before(node);
    // A stop after a norm would keep it from being fused with its weights, which changes the rounding.
    return !is_op(node, "RMS_NORM") || memcmp(op_params, node->op_params, sizeof op_params);
}

void *llama_model_load_from_file(const char *path, struct llama_model_params params) {
    model = params;
    return REAL(llama_model_load_from_file)(path, params);
}

// The faults see the threads that the command asks for, while one does the work: threads on busy cores are very slow.
void *llama_init_from_model(void *weights, struct llama_context_params params) {
    choose_fault();
    context = params;
    layers = llama_model_n_layer(weights);
    params.n_threads = params.n_threads_batch = 1;
    if (before || after) params.cb_eval = on_node;
    return REAL(llama_init_from_model)(weights, params);
}

void llama_batch_ext_clear(struct llama_batch_ext *tokens) {
    memset(&batch, 0, sizeof batch);
    REAL(llama_batch_ext_clear)(tokens);
}

int32_t llama_batch_ext_add_token(struct llama_batch_ext *tokens, llama_seq_id sequence, llama_token token) {
    bool is_first = batch.tokens[sequence % MOST_SEQUENCES]++ == 0;
    batch.sequences += is_first;
    batch.waiting++;
    if (sequence == cleared.sequence) cleared.cells = 0;
    being_saved = -1;
    batches_since_trim[sequence % MOST_SEQUENCES] += is_first;
    return REAL(llama_batch_ext_add_token)(tokens, sequence, token);
}

bool llama_batch_ext_set_output_logits(struct llama_batch_ext *tokens, int32_t index, bool is_output) {
    batch.outputs += is_output;
    return REAL(llama_batch_ext_set_output_logits)(tokens, index, is_output);
}

size_t llama_state_seq_get_size_ext(void *engine, llama_seq_id sequence, uint32_t flags) {
    being_saved = sequence;
    return REAL(llama_state_seq_get_size_ext)(engine, sequence, flags);
}

size_t llama_state_seq_set_data_ext(void *engine, const uint8_t *saved, size_t size, llama_seq_id to, uint32_t flags) {
    if (!on_restore) return REAL(llama_state_seq_set_data_ext)(engine, saved, size, to, flags);
    uint8_t *state = memcpy(malloc(size), saved, size);
    on_restore(state, size);
    size_t read = REAL(llama_state_seq_set_data_ext)(engine, state, size, to, flags);
    free(state);
    return read;
}

bool llama_memory_seq_rm(llama_memory_t memory, llama_seq_id sequence, llama_pos first, llama_pos end) {
    bool cuts = on_cut && first > 0 && end < 0 && llama_memory_seq_pos_max(memory, sequence) >= first;
    if (sequence >= 0) batches_since_trim[sequence % MOST_SEQUENCES] = 0;
    if (first < 0 && sequence >= 0 && sequence == being_saved) {
        cleared.sequence = sequence;
        cleared.cells = llama_memory_seq_pos_max(memory, sequence) + 1;
    }
    bool is_removed = REAL(llama_memory_seq_rm)(memory, sequence, first, end);
    if (cuts) on_cut(memory, sequence, first);
    return is_removed;
}

void llama_memory_seq_add(llama_memory_t memory, llama_seq_id sequence, llama_pos first, llama_pos end, llama_pos by) {
    REAL(llama_memory_seq_add)(memory, sequence, first, end, by);
    if (on_move) on_move(memory, sequence, (struct move){first + by, end + by, -by});
}
