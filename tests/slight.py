"""Faults of any size, to plant in an engine of transformers. None uses the code that names them."""


def rope_base(factor):
    def plant(engine):
        rotary, config = engine.model.model.rotary_emb, engine.model.config
        config.rope_parameters["rope_theta"] *= factor
        rotary.inv_freq = type(rotary)(config).inv_freq

    return plant


def attention_scale(factor, layers=slice(None)):
    def plant(engine):
        for layer in engine.model.model.layers[layers]:
            layer.self_attn.scaling *= factor

    return plant


def temperature(value):
    """In float32, as a sampler applies it."""
    return lambda engine: engine.model.lm_head.register_forward_hook(lambda _, x, logits: logits.float() / value)


def one_mlp(factor):
    def plant(engine):
        layers = engine.model.model.layers
        layers[len(layers) // 2].mlp.register_forward_hook(lambda _, x, output: output * factor)

    return plant
