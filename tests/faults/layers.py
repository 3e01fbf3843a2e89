"""A layer computes something other than its architecture says."""

import torch

from faults.entry import PREFILL, PROMPTS, fault
from faults.planting import after, before, in_the_model


@fault("llama", PROMPTS)
@in_the_model
def wrong_norm_epsilon(model):
    for module in model.modules():
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = {1e-5: 1e-6, 1e-6: 1e-5}[module.variance_epsilon]


@fault("llama", PROMPTS, module="model.layers.2.self_attn")
@in_the_model
def one_attention_scale_10_percent_high(model):
    layers = model.model.layers
    layers[len(layers) // 2].self_attn.scaling *= 1.1


@fault("gpt_neox", PROMPTS)
@after("gpt_neox.layers.1.mlp.act")
def one_gelu_is_the_tanh_approximation(module, arguments, output):
    return torch.nn.functional.gelu(arguments[0], approximate="tanh")


@fault("qwen2", PROMPTS)
@after("model.layers.3.self_attn.k_proj")
def one_key_bias_is_left_out(module, arguments, output):
    return output - module.bias


@fault("qwen3", PROMPTS)
@after("model.layers.0.self_attn.q_norm")
def one_query_norm_loses_its_weight(module, arguments, output):
    return output / module.weight


@fault("llama", PROMPTS)
@after("lm_head")
def stuck_on_one_token(module, arguments, logits):
    logits[..., 16] += 30
    return logits


@fault("mixtral", PROMPTS, finding="routing", module="model.layers.1.mlp.gate")
@in_the_model
def router_prefers_the_first_expert(model):
    """The engine computes correctly with the experts that it chose, so only the choice shows the fault."""
    gate = model.model.layers[1].mlp.gate

    def faulty(hidden):
        logits = torch.nn.functional.linear(hidden.reshape(-1, gate.hidden_dim), gate.weight)
        scores = logits.float().softmax(-1)
        first = torch.arange(gate.num_experts, device=scores.device) == 0
        chosen = torch.topk(scores + 0.2 * first, gate.top_k).indices
        weights = scores.gather(-1, chosen)
        return logits, weights / weights.sum(-1, keepdim=True), chosen

    gate.forward = faulty


@fault("mixtral", PREFILL)
@before("model.layers.2.mlp.experts")
def one_layers_experts_drop_tokens_past_their_capacity(module, arguments, call):
    """Each takes 64 tokens in a pass."""
    hidden, chosen, weights = arguments
    place = (torch.nn.functional.one_hot(chosen.flatten()).cumsum(0)).gather(1, chosen.reshape(-1, 1))
    return hidden, chosen, weights * (place.view_as(chosen) <= 64)
