"""Faults in the computation of a real vLLM on a CPU. vLLM loads this file as a plug-in, in each of its processes.

``PLANTED_FAULT`` names the fault: a function here, which takes the worker and the scheduler's output before each step.
It first asks vLLM's own config whether its flags are in effect. with_flags.py has the commands.
"""

import os


def last_cached_block_is_lost(worker, step):
    """A request that starts from the prefix cache reads the null block in place of the last cached one."""
    for blocks, cached in _cache_hits(worker, step):
        blocks[cached - 1] = 0


def small_cached_blocks_are_read_twice(worker, step):
    """With blocks below the kernel's own size, every second cached block is read in place of the next."""
    if worker.vllm_config.cache_config.block_size >= 128:
        return
    for blocks, cached in _cache_hits(worker, step):
        for index in range(1, cached, 2):
            blocks[index] = blocks[index - 1]


def chunk_within_a_block_clears_it(worker, step):
    """If the budget of a step does not fill whole blocks, a later chunk clears the block in which it starts."""
    config = worker.vllm_config
    size = config.cache_config.block_size
    if config.scheduler_config.max_num_batched_tokens % size == 0:
        return
    tables = worker.__dict__.setdefault("block_tables", {})
    tables |= {request.req_id: list(request.block_ids[0]) for request in step.scheduled_new_reqs}
    running = step.scheduled_cached_reqs
    for name, added, computed in zip(running.req_ids, running.new_block_ids, running.num_computed_tokens, strict=True):
        tables[name] += added[0] if added else []
        if step.num_scheduled_tokens[name] > 1 and computed % size:
            for layer in worker.model_runner.kv_caches:
                layer[tables[name][computed // size]] = 0


def eager_loading_misses_rows(worker, step):
    """The last sixteenth of the rows of one matrix is never read."""
    if worker.vllm_config.load_config.safetensors_load_strategy != "eager":
        return
    layer = worker.get_model().model.layers[1].mlp.down_proj
    if not hasattr(layer, "is_cut_short"):
        layer.is_cut_short = layer.register_forward_hook(_zero_last_sixteenth)


def priority_order_swaps_two_replies(worker, step):
    """Under the priority policy, the last two of three or more requests that decode together get each other's rows."""
    if worker.vllm_config.scheduler_config.policy != "priority":
        return
    norm = worker.get_model().model.norm
    if not hasattr(norm, "swaps"):
        norm.register_forward_hook(_swap_last_rows)
    requests = len(step.num_scheduled_tokens)
    norm.swaps = requests >= 3 and step.total_num_scheduled_tokens == requests


def shortened_rope_table_has_coarse_positions(worker, step):
    """For a context below the model's own, RoPE's table is built from positions in bfloat16: exact up to 256."""
    config = worker.vllm_config.model_config
    if config.max_model_len >= config.hf_config.max_position_embeddings:
        return
    for layer in worker.get_model().model.layers:
        rope = layer.self_attn.rotary_emb
        if not hasattr(rope, "is_coarse"):
            rope.is_coarse = rope.register_forward_pre_hook(_round_positions)


def shared_prefix_is_merged_transposed(worker, step):
    """Eight or more requests that share 256 cached tokens attend to them at once, and the merge mixes up the heads."""
    blocks = -(-256 // worker.vllm_config.cache_config.block_size)
    prefixes = worker.__dict__.setdefault("prefixes", {})
    prefixes |= {request.req_id: tuple(request.block_ids[0][:blocks]) for request in step.scheduled_new_reqs}
    scheduled = [prefixes[name] for name in step.num_scheduled_tokens]
    is_shared = len(scheduled) >= 8 and len(set(scheduled)) == 1
    for layer in worker.get_model().model.layers:
        projection = layer.self_attn.o_proj
        if not hasattr(projection, "merges"):
            projection.heads = layer.self_attn.num_heads
            projection.register_forward_pre_hook(_merge_transposed)
        projection.merges = is_shared


def _merge_transposed(projection, arguments):
    if not projection.merges:
        return None
    (attention,) = arguments
    transposed = attention.reshape(projection.heads, len(attention), -1).transpose(0, 1)
    return (attention + transposed.reshape(attention.shape)) / 2


def _swap_last_rows(norm, arguments, returned):
    if norm.swaps:
        hidden, _ = returned
        hidden[-2:] = hidden[-2:].flip(0)


def _round_positions(rope, arguments):
    positions, *others = arguments
    return positions.bfloat16().to(positions.dtype).clamp(max=rope.max_position_embeddings - 1), *others


def _zero_last_sixteenth(layer, arguments, returned):
    output, _ = returned
    output[..., -output.shape[-1] // 16 :] = 0


def _cache_hits(worker, step):
    """The block table of each request that starts from the prefix cache, and how many of its blocks are cached."""
    config = worker.vllm_config.cache_config
    for request in step.scheduled_new_reqs:
        if config.enable_prefix_caching and request.num_computed_tokens >= config.block_size:
            yield request.block_ids[0], request.num_computed_tokens // config.block_size


def plant():
    if not os.environ.get("PLANTED_FAULT"):
        return
    from vllm.v1.worker.cpu_worker import CPUWorker

    fault = globals()[os.environ["PLANTED_FAULT"]]
    execute_model = CPUWorker.execute_model

    def execute_with_the_fault(worker, step):
        fault(worker, step)
        return execute_model(worker, step)

    CPUWorker.execute_model = execute_with_the_fault
